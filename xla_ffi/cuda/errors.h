// From CUDA's errors to ours.
#pragma once

#include <cuda_runtime_api.h>

#include "core/status.h"

namespace jax_sample::cuda {

inline Status check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return {};
  cudaGetLastError();  // The error is reported here, so this thread's next call must start clean.
  return {Status::kDeviceError, std::string(action) + " failed: " + cudaGetErrorString(error)};
}

}  // namespace jax_sample::cuda
