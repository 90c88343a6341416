# The tests' programs, none of which is in the default target:
#   test_NAME      build/unit/test_NAME, from tests/unit/test_NAME.c
#   unit_tests     all of those
#   tenon_twin     build/libtenon_twin.so, the host twin of CUDA
#   stress         build/stress, which tests an engine under load and short of memory
#   fuzz_targets   build/fuzz/fuzz_NAME, from tests/fuzz
#   test_programs  everything that pytest runs

add_custom_target(unit_tests)
add_custom_target(test_programs)
add_dependencies(test_programs tenon_command unit_tests)

find_library(CMOCKA_LIBRARY cmocka
    HINTS ${PROJECT_BINARY_DIR}/cmocka/usr/lib/${CMAKE_LIBRARY_ARCHITECTURE})
find_path(CMOCKA_INCLUDE cmocka.h HINTS ${PROJECT_BINARY_DIR}/cmocka/usr/include)
if(CMOCKA_LIBRARY AND CMOCKA_INCLUDE)
    file(GLOB unit_sources CONFIGURE_DEPENDS tests/unit/test_*.c)
    foreach(source IN LISTS unit_sources)
        get_filename_component(name ${source} NAME_WE)
        add_executable(${name} EXCLUDE_FROM_ALL ${source})
        target_link_libraries(${name} PRIVATE tenon_internal ${CMOCKA_LIBRARY})
        target_include_directories(${name} SYSTEM PRIVATE ${CMOCKA_INCLUDE})
        target_compile_definitions(${name} PRIVATE
            TENON_TESTS_FOLDER="${PROJECT_SOURCE_DIR}/tests"
            TENON_BUILD_FOLDER="${PROJECT_BINARY_DIR}")
        set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY unit)
        add_dependencies(unit_tests ${name})
    endforeach()
endif()

if(EXISTS ${PROJECT_SOURCE_DIR}/tests/twin/CMakeLists.txt)
    set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
    add_subdirectory(tests/twin EXCLUDE_FROM_ALL)
    add_dependencies(test_programs tenon_twin)
endif()

add_subdirectory(tests/stress EXCLUDE_FROM_ALL)
add_dependencies(test_programs stress)
add_subdirectory(tests/fuzz EXCLUDE_FROM_ALL)
add_dependencies(test_programs fuzz_targets)
