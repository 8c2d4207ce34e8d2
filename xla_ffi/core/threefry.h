// Threefry-2x32, the hash behind JAX's default keys.
#pragma once

#include "core/portable.h"

namespace jax_sample {

template <int... kRotations, class Words>
JAX_SAMPLE_INLINE void threefry_rounds(Words& a, Words& b) {
  ((a += b, b = (b << kRotations | b >> (32 - kRotations)) ^ a), ...);
}

// On a GPU the rotations fill the integer pipe, and the compiler would put this addition there too.
// Multiplying by a 1 that the compiler cannot see moves it to the idle multiply-add pipe. That 1 is
// gridDim.z: every kernel starts through cuda/launcher.h, whose grids have only two dimensions.
template <class Words, class Key>
JAX_SAMPLE_INLINE Words plus_key(Words word, Key key) {
#ifdef __CUDACC__
  return word * gridDim.z + key;
#else
  return word + key;
#endif
}

template <class Words>
struct ThreefryWords {
  Words first, second;
};

// These take scalars or vectors.
template <class Key, class Words>
JAX_SAMPLE_INLINE ThreefryWords<Words> threefry(Key key0, Key key1, Words hi, Words lo) {
  const Key key2 = key0 ^ key1 ^ 0x1bd11bda;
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
  return {a + key2, plus_key(b, key0 + 5)};
}

// Word `hi:lo` of jax.random.bits, which is the hash's two outputs combined.
template <class Key, class Words>
JAX_SAMPLE_INLINE Words threefry_bits(Key key0, Key key1, Words hi, Words lo) {
  const ThreefryWords<Words> words = threefry(key0, key1, hi, lo);
  return words.first ^ words.second;
}

}  // namespace jax_sample
