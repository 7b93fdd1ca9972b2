cmake_minimum_required(VERSION 3.18)
project(kvpack LANGUAGES CXX)
include(csrc/kernels.cmake)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
Python_add_library(_native MODULE csrc/module.cpp csrc/binding.cpp csrc/pool_layout.cpp csrc/latent/entry.cpp
                   csrc/linear/binding.cpp)
set_target_properties(_native PROPERTIES SUFFIX .abi3.so)
target_compile_definitions(_native PRIVATE Py_LIMITED_API=0x030A0000)
add_kernels(_native csrc/linear/kernels.cpp)

install(TARGETS _native LIBRARY DESTINATION kvpack)
# `kvpack install llama.cpp` builds csrc/ggml on the user's machine, against their ggml.
install(DIRECTORY csrc DESTINATION kvpack)
