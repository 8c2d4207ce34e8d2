// Fast float32 functions: a GPU's own instructions, and their stand-ins on a CPU.
#pragma once

#include "core/portable.h"

namespace jax_sample {

#ifndef __CUDACC__
// A weight this small rounds to 0, so exponents are raised to it.
constexpr float kLeastExponent = -100;

// 2^x for x from kLeastExponent to 0, within 2e-7, times `unit`. That is a power of two, so it can
// go into the coefficients without changing any rounding. Scalars and vectors of any width run the
// same operations, so they agree bit for bit.
template <class Floats, class Words>
JAX_SAMPLE_INLINE Floats exp2_series(Floats x, float unit = 1) {
  constexpr float kRounder = 0x1.8p23f;
  const Floats rounded = x + kRounder;
  const Floats f = x - (rounded - kRounder);
  Floats power = f * (1.5403530e-4f * unit) + 1.3333558e-3f * unit;
  power = power * f + 9.6181291e-3f * unit;
  power = power * f + 5.5504109e-2f * unit;
  power = power * f + 2.4022651e-1f * unit;
  power = power * f + 6.9314718e-1f * unit;
  power = power * f + unit;
  return bit_cast<Floats>(bit_cast<Words>(power) + (bit_cast<Words>(rounded) << 23));
}

#endif

#ifdef __CUDACC__
JAX_SAMPLE_INLINE float reciprocal(float x) { return __fdividef(1, x); }
JAX_SAMPLE_INLINE float fma_rounded_up(float a, float b, float c) { return __fmaf_ru(a, b, c); }

JAX_SAMPLE_INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#else
JAX_SAMPLE_INLINE float fast_exp2(float x) {
  return exp2_series<float, uint32_t>(x > kLeastExponent ? x : kLeastExponent);
}

JAX_SAMPLE_INLINE float reciprocal(float x) { return 1 / x; }

JAX_SAMPLE_INLINE float fma_rounded_up(float a, float b, float c) {
  const double exact = double(a) * b + c;
  const float nearest = exact < -FLT_MAX ? -FLT_MAX : float(exact);
  return nearest < exact ? nextafterf(nearest, kInfinity) : nearest;
}
#endif

}  // namespace jax_sample
