# What the Python package cannot do through ctypes. It serves every version of Python, and builds
# without Python's headers.
add_library(tenon_python MODULE calls.c dlpack.c repeat.c)
target_link_libraries(tenon_python PRIVATE tenon)
set_target_properties(tenon_python PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
    BUILD_WITH_INSTALL_RPATH ON
    INSTALL_RPATH "$ORIGIN")
add_dependencies(tenon_command tenon_python)

# In a wheel all lie in the package's folder, from where the library sees NVIDIA's packages.
if(SKBUILD)
    install(TARGETS tenon tenon_python tenon_command DESTINATION tenon COMPONENT wheel)
    install(DIRECTORY ${PROJECT_SOURCE_DIR}/include DESTINATION tenon COMPONENT wheel)
endif()
