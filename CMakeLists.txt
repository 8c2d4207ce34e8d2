# Finds the compilers, and chooses which modules to build. xla_ffi/CMakeLists.txt has their sources.
cmake_minimum_required(VERSION 3.26)
project(jax_sample LANGUAGES NONE)

set(JAX_SAMPLE_CUDA AUTO CACHE STRING
    "Build the CUDA module: AUTO (if an nvcc can), ON, OFF, or WHEELS (with NVIDIA's compiler wheels)")
option(JAX_SAMPLE_NATIVE_TESTS "Build the programs in tests/native in place of the modules" OFF)
set(oldest_cuda 12.8)

include(CheckLanguage)

# The package runs without its modules, so a missing tool is an error only if they were asked for.
function(leave_out what reason)
  if(JAX_SAMPLE_CUDA AND NOT JAX_SAMPLE_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "Cannot build ${what}: ${reason}.")
  endif()
  message(WARNING "Leaving out ${what}: ${reason}.")
endfunction()

function(find_python_package name variable)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import ${name}; print(list(${name}.__path__)[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()

# Each architecture takes minutes to compile, so the default is the cards of this machine.
function(default_cuda_architectures variable)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE listing ERROR_QUIET)
  string(REPLACE "\n" ";" cards "${listing}")
  list(FILTER cards INCLUDE REGEX "^[0-9]+\\.[0-9]$")
  list(TRANSFORM cards REPLACE "\\." "")
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE known)
  set(architectures)
  foreach(card IN LISTS cards)
    if(card GREATER_EQUAL 75 AND known MATCHES "sm_${card}\n")
      list(APPEND architectures ${card})
    elseif(card GREATER 90)
      # The card is newer than the compiler. Its driver will compile Hopper's PTX.
      list(APPEND architectures 90-virtual)
    endif()
  endforeach()
  if(NOT architectures)
    # As when an image is built: every supported card can run one of these.
    set(architectures 75-virtual 90)
  endif()
  list(REMOVE_DUPLICATES architectures)
  set(${variable} "${architectures}" PARENT_SCOPE)
endfunction()

# C++, for both modules.
if(NOT JAX_SAMPLE_NATIVE_TESTS)
  check_language(CXX)
  if(NOT CMAKE_CXX_COMPILER)
    leave_out("the native modules" "there is no working C++ compiler")
    return()
  endif()
endif()
enable_language(CXX)
if(MSVC OR NOT "cxx_std_17" IN_LIST CMAKE_CXX_COMPILE_FEATURES)
  leave_out("the native modules" "they need GCC or Clang with C++17, which ${CMAKE_CXX_COMPILER} is not")
  return()
endif()
find_package(Threads REQUIRED)

if(NOT JAX_SAMPLE_NATIVE_TESTS)
  find_package(Python 3.11 COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  if(NOT Python_FOUND)
    leave_out("the native modules" "Python's headers are missing (on Debian, they are in python3-dev)")
    return()
  endif()
endif()

# CUDA.
if(JAX_SAMPLE_CUDA STREQUAL "WHEELS")
  find_python_package(nvidia.cu13 CUDAToolkit_ROOT)
  set(CMAKE_CUDA_COMPILER "${CUDAToolkit_ROOT}/bin/nvcc")
  string(APPEND CMAKE_CUDA_FLAGS " -L${CUDAToolkit_ROOT}/lib")
elseif(JAX_SAMPLE_CUDA STREQUAL "AUTO")
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    leave_out("the CUDA module" "there is no nvcc that works with this C++ compiler")
    set(JAX_SAMPLE_CUDA OFF)
  endif()
endif()

if(JAX_SAMPLE_CUDA)
  # enable_language fills this in when it is empty: from CUDAARCHS, where conda lists a dozen.
  set(chosen_architectures "${CMAKE_CUDA_ARCHITECTURES}")
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS oldest_cuda)
    leave_out("the CUDA module"
      "it needs nvcc ${oldest_cuda} or later, and ${CMAKE_CUDA_COMPILER} is ${CMAKE_CUDA_COMPILER_VERSION}")
    set(JAX_SAMPLE_CUDA OFF)
  else()
    if(NOT chosen_architectures)
      default_cuda_architectures(chosen_architectures)
    endif()
    set(CMAKE_CUDA_ARCHITECTURES "${chosen_architectures}" CACHE STRING "The cards to compile for" FORCE)
    message(STATUS "CUDA architectures: ${CMAKE_CUDA_ARCHITECTURES}")
  endif()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

add_subdirectory(xla_ffi)
if(JAX_SAMPLE_NATIVE_TESTS)
  add_subdirectory(tests/native)
endif()
