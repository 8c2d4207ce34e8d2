#include "core/soft_cap.h"
#include "soft_cap_check.h"

namespace jax_sample::test {
namespace {

__device__ SoftCapFaults found;

__global__ void check_all(SoftCap cap) {
  using Bits = Order<float>;
  float worst = 0;
  for (uint64_t bits = Bits::bits(-FLT_MAX) + blockIdx.x * blockDim.x + threadIdx.x;
       bits <= Bits::bits(kInfinity); bits += gridDim.x * blockDim.x) {
    const float stored = Bits::value_of_bits(bits), capped = cap(stored);
    if (capped < cap(Bits::value_of_bits(bits - 1))) atomicAdd(&found.decreases, 1);
    if (stored < cap.stored_threshold(capped)) atomicAdd(&found.pruned, 1);
    if (fabsf(stored) < 1e-30f) continue;
    // The division and the product are the contract's own, and are rounded as it says.
    const double exact = tanh(double(stored / cap.cap));
    const double ulp = ldexp(1.0, ilogb(exact) - 23),
                 product_rounding = ldexp(1.0, ilogbf(capped) - 24);
    worst = fmaxf(worst, (fabs(capped - cap.cap * exact) - product_rounding) / cap.cap / ulp);
  }
  atomicMax(reinterpret_cast<int*>(&found.worst_ulps), __float_as_int(worst));
}

}  // namespace

cudaError_t check_soft_cap(float cap, SoftCapFaults& faults) {
  if (const cudaError_t error = cudaMemcpyToSymbol(found, &faults, sizeof faults)) return error;
  check_all<<<4096, 256>>>(SoftCap::at(cap));
  return cudaMemcpyFromSymbol(&faults, found, sizeof faults);
}

}  // namespace jax_sample::test
