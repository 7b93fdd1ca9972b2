cmake_minimum_required(VERSION 3.18)
project(kvpack LANGUAGES CXX)

include(csrc/kernels.cmake)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native NB_SUPPRESS_WARNINGS csrc/module.cpp)
target_link_libraries(_native PRIVATE kvpack_core)
install(TARGETS _native LIBRARY DESTINATION kvpack)
