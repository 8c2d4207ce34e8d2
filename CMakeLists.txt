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
include_directories(xla_ffi)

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

# The CPU kernels. With no contraction into fused multiply-adds, all instruction sets round alike.
add_library(cpu_kernels STATIC xla_ffi/cpu/sampler.cc xla_ffi/cpu/instruction_sets.cc)
target_compile_options(cpu_kernels PRIVATE -ffp-contract=off -Wall)
target_link_libraries(cpu_kernels PUBLIC Threads::Threads)

function(add_loops name)
  add_library(${name} OBJECT xla_ffi/cpu/loops.cc)
  target_compile_definitions(${name} PRIVATE JAX_SAMPLE_LOOPS=${name})
  target_compile_options(${name} PRIVATE -ffp-contract=off -Wall ${ARGN})
  target_sources(cpu_kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_loops(baseline_loops)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_loops(avx2_loops -mavx2 -mf16c)
  add_loops(avx512_loops -mavx512bw -mavx512dq -mavx512vl)
endif()

# The CUDA kernels.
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

  add_library(cuda_kernels STATIC
              xla_ffi/cuda/sort/plan.cu xla_ffi/cuda/fused/plan.cc xla_ffi/cuda/tiled/launch.cu)
  target_include_directories(cuda_kernels SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  foreach(logit jax_sample::Float16 jax_sample::BFloat16 float double)
    string(MAKE_C_IDENTIFIER "fused_${logit}" name)
    add_library(${name} OBJECT xla_ffi/cuda/fused/kernel.cu)
    target_compile_definitions(${name} PRIVATE JAX_SAMPLE_LOGIT=${logit})
    target_sources(cuda_kernels PRIVATE $<TARGET_OBJECTS:${name}>)
  endforeach()
endif()

if(JAX_SAMPLE_NATIVE_TESTS)
  add_subdirectory(tests/native)
  return()
endif()

# The Python modules, which alone know XLA.
find_python_package(jaxlib jaxlib_folder)
find_python_package(nanobind nanobind_folder)
find_package(nanobind CONFIG REQUIRED PATHS "${nanobind_folder}/cmake" NO_DEFAULT_PATH)

add_library(binding STATIC xla_ffi/binding/decode.cc)
target_include_directories(binding SYSTEM PUBLIC "${jaxlib_folder}/include")

foreach(platform cpu cuda)
  if(TARGET ${platform}_kernels)
    nanobind_add_module(_${platform} STABLE_ABI NOMINSIZE xla_ffi/binding/${platform}_module.cc)
    target_link_libraries(_${platform} PRIVATE binding ${platform}_kernels)
    install(TARGETS _${platform} LIBRARY DESTINATION jax_sample)
  endif()
endforeach()
