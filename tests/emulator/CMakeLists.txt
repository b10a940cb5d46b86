# The portable and sm80 kernels as plain C++. The core's symbols come from the process that loads it.
cmake_minimum_required(VERSION 3.24)
project(hotops_emulator LANGUAGES CXX)

option(SANITIZE "Build with AddressSanitizer" OFF)

set(CMAKE_CXX_STANDARD 17)
find_program(CMAKE_CXX_COMPILER_LAUNCHER ccache)
if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "")
endif()
get_filename_component(root ../.. ABSOLUTE)

file(GLOB kernels CONFIGURE_DEPENDS ${root}/src/ops/*/*.cu faulty/*.cu)
list(FILTER kernels EXCLUDE REGEX "_sm90\\.cu$")
# A misaligned access traps, as it does on a GPU.
set_source_files_properties(${kernels} PROPERTIES
  LANGUAGE CXX
  COMPILE_OPTIONS "-O1;-fsanitize=alignment;-fsanitize-undefined-trap-on-error")

add_library(emulator MODULE backend.cpp faults.cpp fiber.cpp machine.cpp tensor_core.cpp ${kernels})
# This folder comes first, so its gpu/*.h stand in for the real ones.
target_include_directories(emulator PRIVATE . ${root}/include ${root}/src)
target_compile_options(emulator PRIVATE
  -O2 -g1 -march=native -fno-strict-aliasing -fno-math-errno -fno-semantic-interposition
  -fvisibility-inlines-hidden -fcf-protection=none -Wno-unknown-pragmas -Wno-attributes -Wno-psabi)
# The real GPU library may be loaded too, and has functions of the same names.
target_link_options(emulator PRIVATE -Wl,-Bsymbolic-functions)
if(SANITIZE)
  set_property(SOURCE ${kernels} tensor_core.cpp APPEND PROPERTY COMPILE_OPTIONS -fsanitize=address)
  target_compile_definitions(emulator PRIVATE SANITIZE)
  target_link_options(emulator PRIVATE -fsanitize=address)
endif()
