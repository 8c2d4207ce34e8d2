// A draw's randomness: the Gumbel noise of jax.random.categorical, computed for single tokens. This
// file alone knows how random bits become noise, and so it also holds every bound on the noise.
#pragma once

#include "core/threefry.h"

namespace jax_sample {

enum class NoiseMode { kLow, kHigh, kCdf };

// How random bits become noise. It is the same for all rows of a call.
struct NoiseType {
  NoiseMode mode = NoiseMode::kLow;
  // A uniform number is made of the upper 23 bits of a word, or 24 if JAX's option
  // jax_legacy_random_uniform is off.
  uint32_t uniform_bits = 23;
};

// The random words w for which (w ^ flip) <= most.
struct BitsRange {
  uint32_t flip = 0, most = ~0u;

  JAX_SAMPLE_INLINE bool contains(uint32_t bits) const { return (bits ^ flip) <= most; }
};

// One row of a key's noise.
struct Noise {
  // No noise is lower than this, because -log(-log(FLT_MIN)) is -4.47.
  static constexpr float kLeast = -4.5f;

  uint32_t key0, key1;
  uint64_t first_counter;  // that of token 0
  uint64_t array_size;     // "high" noise takes a token's second word this much further on
  NoiseType type;

  JAX_SAMPLE_INLINE bool is_high() const { return type.mode == NoiseMode::kHigh; }

  // The same stream, for code that only ever sees "low" noise and should compile to no more.
  JAX_SAMPLE_INLINE Noise as_low() const {
    return {key0, key1, first_counter, 0, {NoiseMode::kLow, type.uniform_bits}};
  }

  // No noise is higher than this. It is -log of the least tail, plus a slack of about 0.02 for the
  // callers' rounding: -log(FLT_MIN) is 87.34, -log(2^-23) is 15.94 and -log(2^-24) is 16.64.
  JAX_SAMPLE_INLINE float most() const {
    return is_high() ? 87.4f : type.uniform_bits == 23 ? 15.96f : 16.66f;
  }

  // The words at these counters, given in halves. It takes scalars or vectors.
  template <class Words>
  JAX_SAMPLE_INLINE Words bits_at(Words upper, Words lower) const {
    return threefry_bits(key0, key1, upper, lower);
  }

  JAX_SAMPLE_INLINE uint32_t bits(uint64_t token) const {
    const uint64_t counter = first_counter + token;
    return bits_at(uint32_t(counter >> 32), uint32_t(counter));
  }

  // A uniform number is an integer times uniform_step(). This takes scalars or vectors.
  template <class Words>
  JAX_SAMPLE_INLINE Words uniform_steps(Words bits) const {
    return bits >> (32 - type.uniform_bits);
  }

  JAX_SAMPLE_INLINE float uniform_step() const {
    return bit_cast<float>((127 - type.uniform_bits) << 23);
  }

  JAX_SAMPLE_INLINE float uniform_of(uint32_t bits) const {
    return int32_t(uniform_steps(bits)) * uniform_step();
  }

  JAX_SAMPLE_INLINE float uniform(uint64_t token) const { return uniform_of(bits(token)); }

  // The one random number of a cdf draw, times 2^64. A row of that mode's noise has just two words.
  JAX_SAMPLE_INLINE uint64_t cdf_uniform() const { return uint64_t(bits(0)) << 32 | bits(1); }

  // "high" noise gives a small uniform number more digits, from a second word. The last term is
  // JAX's, and keeps the number above 0.
  JAX_SAMPLE_INLINE float refined(uint32_t token, float u) const {
    return u + uniform_step() * uniform(array_size + token) +
           (type.uniform_bits == 23 ? FLT_MIN : 0x1p-49f);
  }

  // The token's noise, given its uniform number.
  JAX_SAMPLE_INLINE float gumbel(uint32_t token, float u) const {
    if (!is_high()) return -accurate_log(-accurate_log(max(u, FLT_MIN)));
    if (u < 0.5f) u = refined(token, u);
    return -accurate_log(-accurate_log1p(-u));
  }

  // The noise is -log(-log(1 - tail)), which is at most -log(tail). That bound spares most tokens
  // the two logarithms. This takes scalars or vectors.
  template <class Floats>
  JAX_SAMPLE_INLINE Floats tail(Floats u) const {
    return is_high() ? u : 1.0f - u;
  }

  // The words that give a tail of at most `scaled_tail` / 2^32, and a few more. The uniform number
  // ignores up to 9 bits of a word, so a word can be up to 511 above its scaled "high" tail.
  JAX_SAMPLE_INLINE BitsRange with_tail_under(uint32_t scaled_tail) const {
    if (!is_high()) return {~0u, scaled_tail};
    return {0, scaled_tail | 511};
  }
};

}  // namespace jax_sample
