include_directories(.)

# The CPU kernels. With no contraction into fused multiply-adds, all instruction sets round alike.
add_library(cpu_kernels STATIC cpu/sampler.cc cpu/plain_scores.cc cpu/repeated_rows.cc
            cpu/short_rows.cc cpu/verify.cc cpu/instruction_sets.cc)
target_compile_options(cpu_kernels PRIVATE -ffp-contract=off -Wall)
target_link_libraries(cpu_kernels PUBLIC Threads::Threads)

function(add_loops name)
  add_library(${name} OBJECT cpu/loops.cc)
  target_compile_definitions(${name} PRIVATE JAX_SAMPLE_LOOPS=${name})
  target_compile_options(${name} PRIVATE -ffp-contract=off -Wall ${ARGN})
  target_sources(cpu_kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_loops(baseline_loops)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_loops(avx2_loops -mavx2 -mf16c)
  add_loops(avx512_loops -mavx512bw -mavx512dq -mavx512vl)
endif()

# The choice of a CUDA route, which the CPU module also answers questions about.
add_library(dispatch STATIC cuda/dispatch.cc)

# The CUDA kernels.
if(JAX_SAMPLE_CUDA)
  add_library(cuda_kernels STATIC
              cuda/edits.cu cuda/verify/launch.cu
              cuda/fused.cc cuda/support.cu cuda/cluster/launch.cc cuda/sort/plan.cu
              cuda/short/launch.cu cuda/tiled/launch_draw.cu cuda/tiled/launch_softmax.cu)
  target_link_libraries(cuda_kernels PUBLIC dispatch Threads::Threads)
  target_include_directories(cuda_kernels SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

  function(add_cluster_kernels logit source)
    set(name cluster_${logit}_${source})
    add_library(${name} OBJECT cuda/cluster/kernel.cu)
    target_compile_definitions(${name} PRIVATE JAX_SAMPLE_LOGIT=${logit} JAX_SAMPLE_SOURCE=${source})
    target_sources(cuda_kernels PRIVATE $<TARGET_OBJECTS:${name}>)
  endfunction()

  foreach(logit BFloat16 float double)
    add_cluster_kernels(${logit} LogitSource)
  endforeach()
  foreach(logit BFloat16 float)
    add_cluster_kernels(${logit} GeneralSource)
  endforeach()
  add_cluster_kernels(Float16 EditedSource)
endif()

if(JAX_SAMPLE_NATIVE_TESTS)
  return()
endif()

# The Python modules, which alone know XLA.
find_python_package(jaxlib jaxlib_folder)
find_python_package(nanobind nanobind_folder)
find_package(nanobind CONFIG REQUIRED PATHS "${nanobind_folder}/cmake" NO_DEFAULT_PATH)

add_library(binding STATIC binding/attributes.cc binding/decode.cc)
target_include_directories(binding SYSTEM PUBLIC "${jaxlib_folder}/include")

# In a checkout, jax_sample/_backends/ffi/modules.py works this out too, to refuse a stale module.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.h *.cc *.cu *.cuh)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
set(digests)
foreach(source IN LISTS sources)
  file(SHA256 "${source}" digest)
  list(APPEND digests ${digest})
endforeach()
list(SORT digests)
string(SHA256 source_digest "${digests}")

foreach(platform cpu cuda)
  if(TARGET ${platform}_kernels)
    nanobind_add_module(_${platform} STABLE_ABI NOMINSIZE binding/${platform}_module.cc)
    target_link_libraries(_${platform} PRIVATE binding ${platform}_kernels)
    target_compile_definitions(_${platform} PRIVATE JAX_SAMPLE_SOURCE_DIGEST="${source_digest}")
    install(TARGETS _${platform} LIBRARY DESTINATION jax_sample)
  endif()
endforeach()
target_sources(_cpu PRIVATE binding/describe.cc)
target_link_libraries(_cpu PRIVATE dispatch)
