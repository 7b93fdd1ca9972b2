cmake_minimum_required(VERSION 3.18)
project(kvpack LANGUAGES CXX)

option(KVPACK_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

include_directories(csrc)
# Fusing only where the source says so keeps the standard formats' bytes the same with every compiler.
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno $<$<BOOL:${KVPACK_WERROR}>:-Werror>)

Python_add_library(_native MODULE csrc/module.cpp csrc/attend.cpp csrc/binding.cpp csrc/isa.cpp
                   csrc/pool_layout.cpp csrc/run.cpp csrc/store.cpp)
target_sources(_native PRIVATE csrc/latent/entry.cpp csrc/latent/run.cpp csrc/linear/binding.cpp)
set_target_properties(_native PROPERTIES SUFFIX .abi3.so)
target_compile_definitions(_native PRIVATE Py_LIMITED_API=0x030A0000)

# One kernel source, once for each instruction set. Further arguments are its compiler flags.
function(add_kernels isa)
  string(TOUPPER ${isa} upper)
  add_library(${isa} OBJECT csrc/kernels/kernels.cpp csrc/latent/kernels.cpp csrc/linear/kernels.cpp)
  target_compile_definitions(${isa} PRIVATE KVPACK_ISA=${isa} KVPACK_VECTOR_HEADER="kernels/vector/${isa}.h")
  target_compile_options(${isa} PRIVATE ${ARGN})
  target_link_libraries(_native PRIVATE ${isa})
  target_compile_definitions(_native PRIVATE KVPACK_HAS_${upper})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon -march=armv8.2-a+dotprod)
endif()

install(TARGETS _native LIBRARY DESTINATION kvpack)
