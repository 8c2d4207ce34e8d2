#pragma once

#include <cuda_runtime_api.h>

#include "core/problem.h"
#include "core/status.h"

namespace jax_sample::cuda {

inline Status check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return {};
  cudaGetLastError();  // reported here, so that this thread's next call starts clean
  return {Status::kDeviceError, std::string(action) + " failed: " + cudaGetErrorString(error)};
}

// What a plan was created for.
struct PlanShape {
  int64_t rows, vocab;
  LogitType type;

  Status check_fits(const Problem& problem) const {
    if (problem.batch.rows == rows && problem.vocab == vocab && problem.type == type) return {};
    return invalid_argument("the plan was created for another shape or type");
  }
};

}  // namespace jax_sample::cuda
