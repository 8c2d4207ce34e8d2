// Vectors of the widest size that the file is compiled for. Only loops.cc may include this: each
// instruction set needs copies of its own, which is why the namespace has no name.
#pragma once

#include "core/logit.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace jax_sample::cpu {
namespace {

#if defined(__AVX512BW__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif
constexpr int kLanes = kVectorBytes / 4;

template <class T, int kCount>
struct VectorType {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
};
template <class T, int kCount = kVectorBytes / sizeof(T)>
using Vector = typename VectorType<T, kCount>::Type;
using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;

template <class V>
JAX_SAMPLE_INLINE V load(const void* from) {
  V vector;
  memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class V>
JAX_SAMPLE_INLINE void store(void* to, V vector) {
  memcpy(to, &vector, sizeof vector);
}

// Combines a vector's lanes, by applying `combine` to its halves until one lane is left.
template <class V, class Combine>
JAX_SAMPLE_INLINE auto reduce_lanes(V vector, Combine combine) {
  using Lane = std::decay_t<decltype(vector[0])>;
  constexpr int kHalf = sizeof(V) / sizeof(Lane) / 2;
  if constexpr (kHalf == 1) {
    return Lane(combine(Lane(vector[0]), Lane(vector[1])));
  } else {
    Vector<Lane, kHalf> halves[2];
    store(halves, vector);
    return reduce_lanes(combine(halves[0], halves[1]), combine);
  }
}

template <class V>
JAX_SAMPLE_INLINE auto sum_lanes(V vector) {
  return reduce_lanes(vector, [](auto a, auto b) { return a + b; });
}

// A NaN becomes `least`. GCC 12 makes two instructions of the generic form, where x86 needs one.
JAX_SAMPLE_INLINE Floats at_least(Floats x, float least) {
#if defined(__AVX512BW__)
  return _mm512_maskz_max_ps(0xffff, x, _mm512_set1_ps(least));
#elif defined(__AVX2__)
  return _mm256_max_ps(x, _mm256_set1_ps(least));
#elif defined(__SSE2__)
  return _mm_max_ps(x, _mm_set1_ps(least));
#else
  return x > least ? x : least;
#endif
}

// Bit i is set if lane i of a comparison's result is.
template <class V>
JAX_SAMPLE_INLINE uint64_t lane_bits(V flags) {
  constexpr int kLaneBytes = sizeof(flags[0]);
#if defined(__AVX512BW__)
  if constexpr (kLaneBytes == 2) return _mm512_movepi16_mask(__m512i(flags));
  if constexpr (kLaneBytes == 4) return _mm512_movepi32_mask(__m512i(flags));
#elif defined(__AVX2__)
  if constexpr (kLaneBytes == 2) {
    const __m128i upper = _mm256_extracti128_si256(__m256i(flags), 1);
    return _mm_movemask_epi8(_mm_packs_epi16(_mm256_castsi256_si128(__m256i(flags)), upper));
  }
  if constexpr (kLaneBytes == 4) return _mm256_movemask_ps(__m256(flags));
#elif defined(__SSE2__)
  if constexpr (kLaneBytes == 2)
    return _mm_movemask_epi8(_mm_packs_epi16(__m128i(flags), __m128i{}));
  if constexpr (kLaneBytes == 4) return _mm_movemask_ps(__m128(flags));
#elif defined(__aarch64__)
  if constexpr (kLaneBytes == 2)
    return vaddvq_u16(uint16x8_t(flags) & uint16x8_t{1, 2, 4, 8, 16, 32, 64, 128});
  if constexpr (kLaneBytes == 4) return vaddvq_u32(uint32x4_t(flags) & uint32x4_t{1, 2, 4, 8});
#endif
  uint64_t bits = 0;
  for (int lane = 0; lane < kVectorBytes / kLaneBytes; ++lane)
    bits |= uint64_t(flags[lane] & 1) << lane;
  return bits;
}

// GCC 12 splits a generic widening into halves, which takes three instructions where one does.
JAX_SAMPLE_INLINE Words load_words(const void* shorts) {
#if defined(__AVX512BW__)
  return Words(_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(shorts)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(load<__m128i>(shorts)));
#else
  return __builtin_convertvector(load<Vector<uint16_t, kLanes> >(shorts), Words);
#endif
}

JAX_SAMPLE_INLINE Floats load_floats(const float* logits) { return load<Floats>(logits); }

JAX_SAMPLE_INLINE Floats load_floats(const BFloat16* logits) {
  return Floats(load_words(logits) << 16);
}

JAX_SAMPLE_INLINE Floats load_floats(const Float16* logits) {
#if defined(__AVX512BW__)
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(logits));
#elif defined(__F16C__)
  return _mm256_cvtph_ps(load<__m128i>(logits));
#elif defined(__aarch64__)
  return vcvt_f32_f16(load<float16x4_t>(logits));
#else
  const Ints bits = Ints(load_words(logits)), magnitude = bits & 0x7fff;
  const Ints subnormal = Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Ints rebiased = (magnitude << 13) + (112 << 23) + ((magnitude >= 0x7c00) & (112 << 23));
  return Floats(Words(bits & 0x8000) << 16 | Words(magnitude < 0x400 ? subnormal : rebiased));
#endif
}

}  // namespace
}  // namespace jax_sample::cpu
