# Installs the command, the library, its header, a pkg-config file and a CMake package. All their
# paths are relative, so an installation can be moved.
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tenon)
install(TARGETS tenon_command)
install(TARGETS tenon EXPORT tenon INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/tenon TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

install(EXPORT tenon NAMESPACE tenon:: FILE tenonConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(tenonConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/tenonConfigVersion.cmake DESTINATION ${package_folder})

file(RELATIVE_PATH pkgconfig_to_include
    ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/tenon.pc.in pkgconfig/tenon.pc @ONLY)
install(DIRECTORY ${PROJECT_BINARY_DIR}/pkgconfig TYPE LIB)
