cmake_minimum_required(VERSION 3.18)
project(tenon VERSION 0.1.0 LANGUAGES C)

set(CMAKE_C_STANDARD 17)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE RelWithDebInfo)
endif()

option(TENON_SANITIZE "Build with ASan and UBSan" OFF)
option(TENON_FUZZ "Build the targets of tests/fuzz with libFuzzer, which takes Clang" OFF)
option(TENON_WERROR "Treat warnings as errors" ON)
option(TENON_TESTS "Define the tests' targets, which the default target leaves out" ON)
add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra)
if(TENON_WERROR)
    add_compile_options(-Werror)
endif()
if(TENON_SANITIZE)
    add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all
                        -fno-omit-frame-pointer)
    add_link_options(-fsanitize=address,undefined)
endif()
if(TENON_FUZZ)
    # UBSan stops at its first report unless told to go on; see tests/fuzz/sanitizer.c.
    add_compile_options(-fsanitize=fuzzer-no-link -fsanitize-recover=undefined)
endif()

find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.c)
list(FILTER sources EXCLUDE REGEX "/src/cli/|/templates/")
file(GLOB templates CONFIGURE_DEPENDS src/backend/*/templates/* src/debug/templates/*)
string(REPLACE ";" "|" template_list "${templates}")
add_custom_command(
    OUTPUT embedded_files.c
    COMMAND ${CMAKE_COMMAND} -DOUTPUT=embedded_files.c "-DFILES=${template_list}"
            -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
    DEPENDS ${templates} cmake/embed.cmake
    VERBATIM)

# The unit tests link the archive, to reach what the shared library hides.
add_library(tenon_objects OBJECT ${sources} embedded_files.c)
target_include_directories(tenon_objects PUBLIC include src)
target_link_libraries(tenon_objects PUBLIC Threads::Threads ${CMAKE_DL_LIBS} m)
if(TENON_FUZZ)
    # Tracing comparisons helps to get past a reader's checks. Elsewhere it only halves the speed.
    set(untraced ${sources})
    list(FILTER untraced EXCLUDE REGEX "/src/onnx/|/engine_file.c$")
    set_source_files_properties(${untraced} PROPERTIES
        COMPILE_OPTIONS -fno-sanitize-coverage=trace-cmp)
endif()
add_library(tenon_internal STATIC EXCLUDE_FROM_ALL)
target_link_libraries(tenon_internal PUBLIC tenon_objects)

add_library(tenon SHARED $<TARGET_OBJECTS:tenon_objects>)
target_link_libraries(tenon PRIVATE Threads::Threads ${CMAKE_DL_LIBS} m)
target_include_directories(tenon PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)

include(GNUInstallDirs)
find_package(ZLIB REQUIRED)
file(GLOB_RECURSE command_sources CONFIGURE_DEPENDS src/cli/*.c)
list(FILTER command_sources EXCLUDE REGEX "/src/cli/main.c$")
add_library(tenon_command_parts STATIC ${command_sources})
target_include_directories(tenon_command_parts PUBLIC include)
target_link_libraries(tenon_command_parts PUBLIC Threads::Threads ZLIB::ZLIB m)
add_executable(tenon_command src/cli/main.c)
target_link_libraries(tenon_command PRIVATE tenon_command_parts tenon)
# The command finds the library beside itself, or in the same installation, wherever that is moved.
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(tenon_command PROPERTIES
    OUTPUT_NAME tenon
    BUILD_WITH_INSTALL_RPATH ON
    INSTALL_RPATH "$ORIGIN;$ORIGIN/${bin_to_lib}")

add_subdirectory(python/native)
include(cmake/install.cmake)

if(TENON_TESTS)
    include(cmake/tests.cmake)
endif()
