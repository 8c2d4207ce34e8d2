// The soft cap, cap * tanh(logit / cap), as a LogitSource's transform.
//
// A transform must never decrease, and a library's tanh makes no such promise for its last bit. So
// each kind of hardware has a tanh of its own here, which tests/native checks on every float32.
#pragma once

#include "core/fast_math.h"
#include "core/order.h"

namespace jax_sample {

struct SoftCap {
  // Within this range, neither the inverse nor ten times the cap leaves float32.
  static constexpr float kLeast = 1e-30f, kMost = 1e30f;

  float cap = 0, inverse = 0;  // both are 0 if the call has no cap

  static SoftCap at(float cap) { return {cap, 1 / cap}; }

#ifdef __CUDACC__
  JAX_SAMPLE_INLINE float operator()(float stored) const {
    // Near 0 this is a fitted odd polynomial, and further out 1 - 2 / (exp(2x) + 1). Each is held
    // to its own side of tanh(kSwitch), so that the result cannot step back where they meet.
    constexpr float kSwitch = 0.625f, kTanhAtSwitch = 0.55459972f;
    const float x = fabsf(__fmul_rn(stored, inverse)), square = __fmul_rn(x, x);
    float series = fmaf(square, -5.704042502e-3f, 2.063786238e-2f);
    series = fmaf(series, square, -5.373915657e-2f);
    series = fmaf(series, square, 1.333143115e-1f);
    series = fmaf(series, square, -3.333328068e-1f);
    const float near = fminf(fmaf(__fmul_rn(series, square), x, x), kTanhAtSwitch);
    const float far = fmaf(reciprocal(fast_exp2(__fmul_rn(x, 2 * kLog2E)) + 1), -2, 1);
    const float tanh = x < kSwitch ? near : fmaxf(far, kTanhAtSwitch);
    // The explicit product cannot be fused with a later sum, which would round differently at each
    // place where this is inlined.
    return stored > -kInfinity ? copysignf(__fmul_rn(cap, tanh), stored) : stored;
  }

  // See Identity. Each step backs off by 2e-6 of its value, which is several times the error of the
  // function above or of atanhf. The last term is for logits that vanish when divided by the cap.
  JAX_SAMPLE_INLINE float stored_threshold(float value) const {
    const auto lowered = [](float x) { return fmaf(fabsf(x), -2e-6f, x); };
    const float tanh = lowered(value * inverse);
    if (!(tanh > -1)) return fminf(value, -FLT_MAX);
    return tanh < 1 ? lowered(cap * atanhf(tanh)) - (cap + 1) * FLT_MIN : kInfinity;
  }
#else
  JAX_SAMPLE_INLINE float operator()(float stored) const { return apply<float, double>(stored); }

  // This takes scalars or vectors, which run the same operations and so agree bit for bit.
  //
  // It is a rational approximation of tanh(x / 4), doubled twice by tanh(2x) = 2t / (1 + t^2). That
  // is within 2e-9 and rises strictly, and float64 rounds it far too finely to undo either.
  template <class Floats, class Doubles>
  JAX_SAMPLE_INLINE Floats apply(Floats stored) const {
    const float limit = 10 * cap;  // tanh(10) is 1 in float32
    const Floats clamped = stored > limit ? limit : stored < -limit ? -limit : stored;
    Doubles x;
    convert(clamped, x);
    x *= 0.25 / cap;
    const Doubles square = x * x;
    Doubles above = x * (945 + square * (105 + square)), below = 945 + square * (420 + 15 * square);
    for (int doubling = 0; doubling < 2; ++doubling) {
      const Doubles product = above * below;
      below = above * above + below * below;
      above = product + product;
    }
    Floats capped;
    convert(above / below * double(cap), capped);
    return stored > -kInfinity ? capped : stored;
  }

  template <class From, class To>
  static JAX_SAMPLE_INLINE void convert(const From& from, To& to) {
    if constexpr (std::is_scalar_v<From>) {
      to = To(from);
    } else {
      to = __builtin_convertvector(from, To);
    }
  }
#endif

  // The least float32 that is capped to `value` or more, and the greatest that is capped to `value`
  // or less. They let plain JAX apply a cut to stored logits, without a tanh of its own.
  struct StoredRange {
    float least, greatest;
  };

  JAX_SAMPLE_INLINE StoredRange stored_range(float value) const {
    using Bits = Order<float>;
    // The bits of the first float from -inf up for which `holds` is true, or those after +inf's.
    const auto first = [&](auto holds) {
      uint32_t low = Bits::bits(-kInfinity), high = Bits::bits(kInfinity) + 1;
      while (low < high) {
        const uint32_t middle = low + (high - low) / 2;
        const bool found = holds((*this)(Bits::value_of_bits(middle)));
        low = found ? low : middle + 1, high = found ? middle : high;
      }
      return low;
    };
    return {Bits::value_of_bits(first([&](float capped) { return capped >= value; })),
            Bits::value_of_bits(first([&](float capped) { return capped > value; }) - 1)};
  }
};

}  // namespace jax_sample
