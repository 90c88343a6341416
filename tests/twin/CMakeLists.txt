# libtenon_twin.so stands in for both the CUDA driver and NVRTC, when TENON_CUDA_DRIVER and
# TENON_NVRTC name it, and runs the cuda back end's kernels on the host. It reports an sm_86 GPU, or
# the architecture in TENON_TWIN_ARCH; 4 multiprocessors, or TENON_TWIN_MULTIPROCESSORS; and 4 GiB
# of memory, or the bytes in TENON_TWIN_MEMORY.
# It compiles kernels as C++ with the C compiler, so that they share the build's sanitizers.
# TENON_CUBLASLT and TENON_CUDNN may name it too.

file(GLOB twin_sources CONFIGURE_DEPENDS *.c)
add_library(tenon_twin SHARED ${twin_sources} ../../src/base/floats.c ../../src/base/types.c)
target_include_directories(tenon_twin PRIVATE ../../include ../../src)
target_compile_options(tenon_twin PRIVATE -O3)
# ThreadSanitizer cannot follow the fibers, and a real driver is closed to it too.
target_compile_options(tenon_twin PRIVATE -fno-sanitize=thread)
target_compile_definitions(tenon_twin PRIVATE
    TWIN_COMPILER="${CMAKE_C_COMPILER}"
    TWIN_INCLUDE_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}/include"
    $<$<BOOL:${TENON_SANITIZE}>:TWIN_SANITIZE>)
target_link_libraries(tenon_twin PRIVATE Threads::Threads ${CMAKE_DL_LIBS} m)

if(TARGET test_twin)
    add_dependencies(test_twin tenon_twin)
endif()
