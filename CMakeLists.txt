# Builds hcapsnet_ext._core, which links no torch. setup.py drives this file.
cmake_minimum_required(VERSION 3.24)
project(hcapsnet LANGUAGES CXX)

include(csrc/core.cmake)
add_core_module()
include(cmake/cuda.cmake)

add_cpu_kernels(baseline 16)
set(processor ${CMAKE_SYSTEM_PROCESSOR})
if(APPLE AND CMAKE_OSX_ARCHITECTURES)
  set(processor ${CMAKE_OSX_ARCHITECTURES})
endif()
if(processor MATCHES "^(x86_64|AMD64|amd64)$")
  add_cpu_kernels(avx2 32 -mavx2 -mfma)
  add_cpu_kernels(avx512 64 -mavx2 -mfma -mavx512f -mavx512vl -mavx512dq -mavx512bw)
  target_compile_definitions(_core PRIVATE HCAPS_X86_KERNELS)
endif()
