cmake_minimum_required(VERSION 3.18...4.0)
project(excavate LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)
find_package(nanobind CONFIG REQUIRED)

# One module per instruction set. In a shared one, the linker could hand the AVX-512 copy of an
# inline function to a CPU without AVX-512.
function(add_primitives isa)
  set(name _native_${isa})
  nanobind_add_module(${name} NOMINSIZE kernels/csrc/module.cpp)
  target_compile_definitions(${name} PRIVATE MODULE_NAME=${name})
  target_compile_options(${name} PRIVATE -O3 -fno-math-errno -ffp-contract=fast -Wno-psabi ${ARGN})
  target_link_libraries(${name} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  install(TARGETS ${name} LIBRARY DESTINATION excavate_kernels)
endfunction()

if(EXCAVATE_SANITIZE)
  # The vector widths of AVX2 and AVX-512 in portable code, so that any CPU can check both tilings.
  add_link_options(-fsanitize=address,undefined)
  set(checks -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_primitives(narrow -DVECTOR_BYTES=32 ${checks})
  add_primitives(wide -DVECTOR_BYTES=64 ${checks})
else()
  add_primitives(portable)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    add_primitives(avx2 -mavx2 -mfma)
    add_primitives(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma)
  endif()
endif()
