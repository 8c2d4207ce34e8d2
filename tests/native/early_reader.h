// A kernel that reads its operand as XLA's may: launched early, and before it waits.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace jax_sample::test {

cudaError_t copy_without_waiting(const void* from, uint32_t* to, uint32_t words, cudaStream_t);

}  // namespace jax_sample::test
