# The kernels and their threaded operations, for whichever binding includes this file.
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
option(KVPACK_WERROR "Treat compiler warnings as errors" OFF)

set(csrc ${CMAKE_CURRENT_LIST_DIR})
include_directories(${csrc})
# Fusing only where the source says so keeps the standard formats' bytes the same with every compiler.
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno $<$<BOOL:${KVPACK_WERROR}>:-Werror>)

# Compiles `sources` for one instruction set. Further arguments are its compiler flags.
function(add_instruction_set binding sources isa)
  string(TOUPPER ${isa} upper)
  add_library(${isa} OBJECT ${csrc}/kernels/kernels.cpp ${csrc}/latent/kernels.cpp ${sources})
  target_compile_definitions(${isa} PRIVATE KVPACK_ISA=${isa} KVPACK_VECTOR_HEADER="kernels/vector/${isa}.h")
  target_compile_options(${isa} PRIVATE ${ARGN})
  target_link_libraries(${binding} PRIVATE ${isa})
  target_compile_definitions(${binding} PRIVATE KVPACK_HAS_${upper})
endfunction()

# Further arguments are the binding's own kernels, which are also compiled once for each instruction set.
function(add_kernels binding)
  target_sources(${binding} PRIVATE ${csrc}/attend.cpp ${csrc}/isa.cpp ${csrc}/run.cpp ${csrc}/store.cpp
                                    ${csrc}/latent/run.cpp)
  add_instruction_set(${binding} "${ARGN}" portable)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    add_instruction_set(${binding} "${ARGN}" avx2 -mavx2 -mfma -mf16c)
    add_instruction_set(${binding} "${ARGN}" avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    add_instruction_set(${binding} "${ARGN}" neon -march=armv8.2-a+dotprod)
  endif()
endfunction()
