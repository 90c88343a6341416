# build/fuzz/fuzz_NAME, from fuzz_NAME.c. Without TENON_FUZZ, it only replays the files given to it.
add_custom_target(fuzz_targets)

function(add_fuzz_target name)
    add_executable(${name} ${name}.c sanitizer.c ${ARGN})
    target_link_libraries(${name} PRIVATE tenon_command_parts tenon_internal)
    set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fuzz)
    if(TENON_FUZZ)
        target_link_options(${name} PRIVATE -fsanitize=fuzzer)
    else()
        target_sources(${name} PRIVATE replay.c)
    endif()
    add_dependencies(fuzz_targets ${name})
endfunction()

add_fuzz_target(fuzz_npy arrays.c)
add_fuzz_target(fuzz_npz arrays.c)
add_fuzz_target(fuzz_pb arrays.c)

# The symbols that stand_ins.c takes.
set(wrapped tn_load_modules tn_load_driver tn_load_nvrtc tn_reference_backend tn_execute_plan
            tn_apply_arithmetic)
list(TRANSFORM wrapped PREPEND "LINKER:--wrap=")
add_library(fuzz_engines OBJECT engines.c stand_ins.c choices.c mutations.c)
target_link_libraries(fuzz_engines PUBLIC tenon_internal)
target_link_options(fuzz_engines INTERFACE ${wrapped})
foreach(name fuzz_model fuzz_engine)
    add_fuzz_target(${name})
    target_link_libraries(${name} PRIVATE fuzz_engines)
endforeach()
