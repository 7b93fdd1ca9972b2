# Defines kvpack_core: everything native but the Python binding, with the kernels once for each instruction set.
option(KVPACK_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(kvpack_dir ${CMAKE_CURRENT_LIST_DIR})

add_library(kvpack_core STATIC
  ${kvpack_dir}/attend.cpp ${kvpack_dir}/isa.cpp ${kvpack_dir}/run.cpp ${kvpack_dir}/store.cpp)
target_include_directories(kvpack_core PUBLIC ${kvpack_dir})
# Fusing only where the source says so keeps the stored bytes the same with every compiler.
set(kvpack_flags -Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno $<$<BOOL:${KVPACK_WERROR}>:-Werror>)
target_compile_options(kvpack_core PUBLIC ${kvpack_flags})

find_package(OpenMP)
if(OpenMP_CXX_FOUND)
  target_link_libraries(kvpack_core PUBLIC OpenMP::OpenMP_CXX)
else()
  message(WARNING "OpenMP was not found, so kvpack's CPU kernels will use one thread.")
endif()

function(kvpack_add_kernels isa)
  string(TOUPPER ${isa} upper)
  add_library(kvpack_${isa} OBJECT ${kvpack_dir}/kernels/kernels.cpp)
  target_include_directories(kvpack_${isa} PRIVATE ${kvpack_dir})
  target_compile_definitions(kvpack_${isa} PRIVATE KVPACK_ISA=${isa} KVPACK_VECTOR_HEADER="kernels/vector/${isa}.h")
  target_compile_options(kvpack_${isa} PRIVATE ${kvpack_flags} ${ARGN})
  target_sources(kvpack_core PRIVATE $<TARGET_OBJECTS:kvpack_${isa}>)
  target_compile_definitions(kvpack_core PRIVATE KVPACK_HAS_${upper})
endfunction()

kvpack_add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  kvpack_add_kernels(avx2 -mavx2 -mfma -mf16c)
  kvpack_add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  kvpack_add_kernels(neon -march=armv8.2-a+dotprod)
endif()
