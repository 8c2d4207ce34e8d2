#include <algorithm>
#include <future>

#include "cuda/support.h"

namespace jax_sample::cuda {
namespace {

// This is compiled like all the other kernels, so it loads where they do.
__global__ void probe() {}

}  // namespace

int least_compute_capability() { return std::min({__CUDA_ARCH_LIST__}) / 10; }

std::string why_unusable(int device) {
  // The current device and the last error belong to a thread, so a new one disturbs nobody.
  auto load = std::async(std::launch::async, [device] {
    cudaFuncAttributes unused;
    const cudaError_t error = cudaSetDevice(device);
    return error ? error : cudaFuncGetAttributes(&unused, probe);
  });
  const cudaError_t error = load.get();
  return error ? cudaGetErrorString(error) : "";
}

}  // namespace jax_sample::cuda
