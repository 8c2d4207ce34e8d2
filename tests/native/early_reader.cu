#include "cuda/common/early_launch.cuh"
#include "cuda/launcher.h"
#include "early_reader.h"

namespace jax_sample::test {
namespace {

__global__ void copy(const uint32_t* from, uint32_t* to, uint32_t words) {
  for (uint32_t at = threadIdx.x; at < words; at += blockDim.x) to[at] = from[at];
  __syncthreads();
  cuda::wait_for_last_kernel();
}

}  // namespace

cudaError_t copy_without_waiting(const void* from, uint32_t* to, uint32_t words,
                                 cudaStream_t stream) {
  cuda::Launch launch = {1, 1, 64};
  launch.early = true;
  cudaLaunchAttribute attribute;
  const cudaLaunchConfig_t config = launch.config(stream, attribute);
  return cudaLaunchKernelEx(&config, copy, static_cast<const uint32_t*>(from), to, words);
}

}  // namespace jax_sample::test
