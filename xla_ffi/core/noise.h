// The Gumbel noise of jax.random.categorical, computed for single tokens.
#pragma once

#include "core/portable.h"

namespace jax_sample {

template <int... kRotations, class Words>
JAX_SAMPLE_INLINE void threefry_rounds(Words& a, Words& b) {
  ((a += b, b = (b << kRotations | b >> (32 - kRotations)) ^ a), ...);
}

// A GPU would merge this addition with the next, on the pipe that the rotations already fill. Times
// a 1 that its compiler cannot see, it goes to the multiplier's.
template <class Words>
JAX_SAMPLE_INLINE Words plus_key(Words word, uint32_t key) {
#ifdef __CUDACC__
  return word * gridDim.z + key;
#else
  return word + key;
#endif
}

// Word `hi:lo` of jax.random.bits: Threefry-2x32's two outputs, combined. Takes scalars or vectors.
template <class Words>
JAX_SAMPLE_INLINE Words random_bits(uint32_t key0, uint32_t key1, Words hi, Words lo) {
  const uint32_t key2 = key0 ^ key1 ^ 0x1bd11bda;
  Words a = plus_key(hi, key0), b = lo + key1;
  threefry_rounds<13, 15, 26, 6>(a, b);
  a = plus_key(a, key1), b = plus_key(b, key2 + 1);
  threefry_rounds<17, 29, 16, 24>(a, b);
  a = plus_key(a, key2), b = plus_key(b, key0 + 2);
  threefry_rounds<13, 15, 26, 6>(a, b);
  a = plus_key(a, key0), b = plus_key(b, key1 + 3);
  threefry_rounds<17, 29, 16, 24>(a, b);
  a = plus_key(a, key1), b = plus_key(b, key2 + 4);
  threefry_rounds<13, 15, 26, 6>(a, b);
  return (a + key2) ^ plus_key(b, key0 + 5);
}

template <class Floats, class Words>
JAX_SAMPLE_INLINE Floats uniform_of(Words bits) {
  return bit_cast<Floats>(bits >> 9 | 0x3f800000u) - 1.0f;
}

// One row's stretch of a key's stream.
struct Noise {
  // No noise is lower: -log(-log(FLT_MIN)) is -4.47.
  static constexpr float kLeast = -4.5f;

  uint32_t key0, key1;
  uint64_t first_counter;
  uint64_t array_size;  // "high" takes its second word this much further on
  bool high;

  // No noise is higher: -log(2^-23) is 15.94, and -log(FLT_MIN) is 87.34.
  JAX_SAMPLE_INLINE float most() const { return high ? 87.4f : 15.96f; }

  JAX_SAMPLE_INLINE uint32_t bits(uint64_t offset) const {
    const uint64_t counter = first_counter + offset;
    return random_bits(key0, key1, uint32_t(counter >> 32), uint32_t(counter));
  }

  JAX_SAMPLE_INLINE float uniform(uint64_t offset) const { return uniform_of<float>(bits(offset)); }

  // "high" noise gives a small `uniform` more digits, from a second word.
  JAX_SAMPLE_INLINE float refined(uint32_t token, float u) const {
    return u + 0x1p-23f * uniform(array_size + token) + FLT_MIN;
  }

  // The token's noise, given its `uniform`.
  JAX_SAMPLE_INLINE float gumbel(uint32_t token, float u) const {
    if (!high) return -accurate_log(-accurate_log(max(u, FLT_MIN)));
    if (u < 0.5f) u = refined(token, u);
    return -accurate_log(-accurate_log1p(-u));
  }

  // A number t with noise <= -log(t), which spares most tokens the two logarithms.
  template <class Floats>
  JAX_SAMPLE_INLINE Floats tail(Floats u) const {
    return high ? u : 1.0f - u;
  }
};

}  // namespace jax_sample
