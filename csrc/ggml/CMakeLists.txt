# kvpack's backend for one llama.cpp, and the driver by which Python runs that llama.cpp.
cmake_minimum_required(VERSION 3.18)
project(kvpack-ggml LANGUAGES CXX)
set(LLAMA_SOURCE "" CACHE PATH "llama.cpp's source")
set(LLAMA_PROGRAMS "" CACHE PATH "The folder of its programs and shared libraries")
include(../kernels.cmake)
find_package(OpenMP REQUIRED)
include_directories(SYSTEM ${LLAMA_SOURCE}/include ${LLAMA_SOURCE}/ggml/include ${LLAMA_SOURCE}/ggml/src)

# The name that ggml gives itself.
file(STRINGS ${LLAMA_SOURCE}/ggml/CMakeLists.txt version REGEX "^set\\(GGML_VERSION_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" version "${version}")
list(JOIN version . version)
execute_process(COMMAND git rev-parse --short HEAD WORKING_DIRECTORY ${LLAMA_SOURCE}/ggml OUTPUT_VARIABLE commit
                OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT commit)
  set(commit unknown)
endif()

# It links no ggml, and so uses that of the program that loads it.
add_library(ggml-kvpack MODULE cache.cpp cached_layer.cpp device.cpp drift.cpp layer.cpp read_row.cpp snapshot.cpp
            spec.cpp step.cpp)
add_kernels(ggml-kvpack)
target_link_libraries(ggml-kvpack PRIVATE OpenMP::OpenMP_CXX)
target_link_options(ggml-kvpack PRIVATE $<$<PLATFORM_ID:Darwin>:LINKER:-undefined,dynamic_lookup>)
set_source_files_properties(device.cpp PROPERTIES COMPILE_DEFINITIONS
                            "KVPACK_GGML_VERSION=\"${version}\";KVPACK_GGML_COMMIT=\"${commit}\"")
set_source_files_properties(read_row.cpp PROPERTIES COMPILE_DEFINITIONS
                            "KVPACK_ISA=portable;KVPACK_VECTOR_HEADER=\"kernels/vector/portable.h\"")

add_library(kvpack-driver MODULE driver.cpp)
target_link_directories(kvpack-driver PRIVATE ${LLAMA_PROGRAMS})
target_link_libraries(kvpack-driver PRIVATE llama ggml ggml-base)
