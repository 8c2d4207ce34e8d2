// The types that logits are stored in, and the types that they are compared in.
#pragma once

#include <type_traits>

#include "core/portable.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace jax_sample {

enum class LogitType { kFloat16, kBFloat16, kFloat32, kFloat64 };

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

template <class Logit>
using ValueOf = std::conditional_t<std::is_same_v<Logit, double>, double, float>;

JAX_SAMPLE_INLINE double widen(double x) { return x; }
JAX_SAMPLE_INLINE float widen(float x) { return x; }
JAX_SAMPLE_INLINE float widen(BFloat16 x) { return bit_cast<float>(uint32_t(x.bits) << 16); }

JAX_SAMPLE_INLINE float widen(Float16 x) {
#ifdef __CUDACC__
  return __half2float(__ushort_as_half(x.bits));
#else
  const uint32_t sign = uint32_t(x.bits & 0x8000) << 16, magnitude = x.bits & 0x7fff;
  const uint32_t subnormal = bit_cast<uint32_t>(float(int32_t(magnitude)) * 0x1p-24f);
  const uint32_t rebiased = (magnitude << 13) + ((magnitude < 0x7c00 ? 112 : 224) << 23);
  return bit_cast<float>(sign | (magnitude < 0x400 ? subnormal : rebiased));
#endif
}

// Calls `function` with a value of the C++ type that `type` names.
template <class Function>
auto with_logit_type(LogitType type, Function function) {
  switch (type) {
    case LogitType::kFloat16:
      return function(Float16{});
    case LogitType::kBFloat16:
      return function(BFloat16{});
    case LogitType::kFloat32:
      return function(float{});
    default:
      return function(double{});
  }
}

}  // namespace jax_sample
