# Builds hcapsnet_ext._core, which links no torch. setup.py drives this file.
cmake_minimum_required(VERSION 3.24)
project(hcapsnet LANGUAGES CXX)

set(HCAPSNET_CUDA "auto" CACHE STRING "Build the CUDA kernels: auto (if nvcc is found), 1 or 0")
set(HCAPSNET_CUDA_ARCHITECTURES "" CACHE STRING "Such as 80;90. Empty: every family that nvcc knows")

include(csrc/core.cmake)
add_core_module()

if(HCAPSNET_CUDA STREQUAL "auto" OR HCAPSNET_CUDA)
  find_program(HCAPSNET_NVCC NAMES $ENV{CUDACXX} nvcc NAMES_PER_DIR
    HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda /opt/cuda PATH_SUFFIXES bin)
  if(NOT HCAPSNET_NVCC AND NOT HCAPSNET_CUDA STREQUAL "auto")
    message(FATAL_ERROR "HCAPSNET_CUDA=1, but no nvcc was found. Put it on PATH, or set CUDA_HOME.")
  endif()
endif()

if(HCAPSNET_NVCC)
  set(CMAKE_CUDA_COMPILER ${HCAPSNET_NVCC})
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  message(STATUS "Building CUDA kernels with ${HCAPSNET_NVCC}; HCAPSNET_CUDA=0 leaves them out")
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
    message(FATAL_ERROR "The CUDA kernels need nvcc 12 or later, and ${HCAPSNET_NVCC} is "
      "${CMAKE_CUDA_COMPILER_VERSION}. Set CUDA_HOME to a newer toolkit, or HCAPSNET_CUDA=0 for the CPU path alone.")
  endif()

  set(architectures ${HCAPSNET_CUDA_ARCHITECTURES})
  if(NOT architectures)
    # Code for x.0 also runs on x.y, so the first of each family is enough.
    execute_process(COMMAND ${HCAPSNET_NVCC} --list-gpu-code OUTPUT_VARIABLE known COMMAND_ERROR_IS_FATAL ANY)
    string(REGEX MATCHALL "sm_([89]|[1-9][0-9])0\n" architectures "${known}\n")
    list(TRANSFORM architectures REPLACE "[^0-9]" "")
    if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
      list(REMOVE_ITEM architectures 110)  # Jetson only
    endif()
    list(SORT architectures COMPARE NATURAL)
  endif()
  list(TRANSFORM architectures PREPEND sm_)
  # One PTX serves them all, which saves most of the build time, and ships for GPUs yet to come.
  list(APPEND architectures compute_80)
  list(JOIN architectures "," codes)

  add_library(cuda_kernels OBJECT ${CUDA_SOURCES})
  target_compile_options(cuda_kernels PRIVATE
    --gpu-architecture=compute_80 --gpu-code=${codes} --threads=2 -Xfatbin=-compress-all)
  set_target_properties(cuda_kernels PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
  target_link_libraries(_core PRIVATE cuda_kernels)
  set_target_properties(_core PROPERTIES CUDA_RUNTIME_LIBRARY Static)
  describe_cuda("${CMAKE_CUDA_COMPILER_VERSION}" "${codes}")
else()
  message(STATUS "Building the CPU path alone")
  describe_cuda("" "")
endif()

add_cpu_kernels(baseline 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_kernels(avx2 32 -mavx2 -mfma)
  add_cpu_kernels(avx512 64 -mavx2 -mfma -mavx512f -mavx512vl -mavx512dq -mavx512bw)
  target_compile_definitions(_core PRIVATE HCAPS_X86_KERNELS)
endif()
