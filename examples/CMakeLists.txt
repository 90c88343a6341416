# cmake -S examples -B build-example -DCMAKE_PREFIX_PATH=<where Tenon is installed>
cmake_minimum_required(VERSION 3.18)
project(classify LANGUAGES C)

find_package(tenon 0.1 REQUIRED)
add_executable(classify classify.c)
target_link_libraries(classify PRIVATE tenon::tenon)
