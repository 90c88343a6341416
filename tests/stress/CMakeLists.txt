# build/stress puts an engine under load and takes its memory away; tests/test_stress.py runs it. The
# linker sends the library's calls of these functions through ledger.c and driver.c.

file(GLOB stress_sources CONFIGURE_DEPENDS *.c)
add_executable(stress ${stress_sources})
target_link_libraries(stress PRIVATE tenon_internal)
foreach(function malloc calloc realloc posix_memalign strdup free mmap munmap fopen pthread_create
                 dlsym tn_allocate tn_duplicate tn_grow tn_defer)
    target_link_options(stress PRIVATE LINKER:--wrap=${function})
endforeach()
set_target_properties(stress PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
