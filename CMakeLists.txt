cmake_minimum_required(VERSION 3.26)
project(jax_sample LANGUAGES CXX)

set(JAX_SAMPLE_CUDA AUTO CACHE STRING
    "Build the CUDA module: AUTO (if there is an nvcc), ON, OFF, or WHEELS (with NVIDIA's compiler wheels)")
option(JAX_SAMPLE_NATIVE_TESTS "Build the programs in tests/native in place of the modules" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

find_package(Threads REQUIRED)

if(NOT JAX_SAMPLE_NATIVE_TESTS)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
endif()

function(find_python_package name variable)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import ${name}; print(list(${name}.__path__)[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()

if(JAX_SAMPLE_CUDA STREQUAL "WHEELS")
  find_python_package(nvidia.cu13 CUDAToolkit_ROOT)
  set(CMAKE_CUDA_COMPILER "${CUDAToolkit_ROOT}/bin/nvcc")
  string(APPEND CMAKE_CUDA_FLAGS " -L${CUDAToolkit_ROOT}/lib")
elseif(JAX_SAMPLE_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    set(JAX_SAMPLE_CUDA OFF)
  endif()
endif()

if(JAX_SAMPLE_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90 CACHE STRING "Machine code for these, and PTX for later cards")
  enable_language(CUDA)
endif()

add_subdirectory(xla_ffi)
if(JAX_SAMPLE_NATIVE_TESTS)
  add_subdirectory(tests/native)
endif()
