// Sixteen bytes of logits, worked on in their stored type. A LogitSource's transform comes after.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/logit.h"

namespace jax_sample::cuda {

// A thread loads this many packets at once, and marks their tokens in one 32-bit word.
constexpr int kPacketsPerLoad = 4;

// The greater of the two, or a positive NaN if either is a NaN.
JAX_SAMPLE_INLINE float max_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a || b != b ? __int_as_float(INT32_MAX) : fmaxf(a, b);
#endif
}

JAX_SAMPLE_INLINE double max_or_nan(double a, double b) { return a > b || a != a ? a : b; }

// 1 if a >= b, and otherwise 0. For floats, the compiler would not use the one instruction for it.
JAX_SAMPLE_INLINE float one_if_at_least(float a, float b) {
  asm("set.ge.f32.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

JAX_SAMPLE_INLINE float one_if_at_least(double a, double b) { return a >= b; }

// float and double.
template <class Logit, bool kPaired = sizeof(Logit) == 2>
struct alignas(16) Packet {
  static constexpr int kTokens = 16 / sizeof(Logit);
  using Threshold = Logit;

  Logit logits[kTokens];

  JAX_SAMPLE_INLINE Logit value(int token) const { return logits[token]; }

  // Sets the tokens whose bit is clear to -inf.
  JAX_SAMPLE_INLINE void keep(uint32_t bits) {
#pragma unroll
    for (int at = 0; at < kTokens; ++at) logits[at] = bits >> at & 1 ? logits[at] : -kInfinity;
  }

  JAX_SAMPLE_INLINE void max_with(const Packet& other) {
#pragma unroll
    for (int at = 0; at < kTokens; ++at) logits[at] = max_or_nan(logits[at], other.logits[at]);
  }

  JAX_SAMPLE_INLINE Logit max() const {
    Logit max = logits[0];
#pragma unroll
    for (int at = 1; at < kTokens; ++at) max = max_or_nan(max, logits[at]);
    return max;
  }

  static JAX_SAMPLE_INLINE Threshold threshold_of(Logit value) { return value; }

  // Bit i is set if token i of a load's packets reaches `threshold`.
  static JAX_SAMPLE_INLINE uint32_t marks(const Packet* packets, Threshold threshold) {
    // The bits are added up as floats, which takes half the work off the busy integer pipe. Every
    // sum is exact, and the start of 2^23 puts it in the low bits of the mantissa.
    float sum = 0x1p23f;
#pragma unroll
    for (int at = 0; at < kPacketsPerLoad * kTokens; ++at) {
      sum =
          fmaf(one_if_at_least(packets[at / kTokens].value(at % kTokens), threshold), 1 << at, sum);
    }
    return __float_as_uint(sum) & 0xffff;
  }
};

// float16 and bfloat16, two tokens an instruction.
template <class Logit>
struct alignas(16) Packet<Logit, true> {
  static constexpr int kTokens = 8, kPairs = 4;
  static constexpr bool kHalf = std::is_same_v<Logit, Float16>;
  using Pair = std::conditional_t<kHalf, __half2, __nv_bfloat162>;
  using Threshold = uint32_t;

  uint32_t pairs[kPairs];

  static JAX_SAMPLE_INLINE Pair as_pair(uint32_t bits) { return reinterpret_cast<Pair&>(bits); }

  static JAX_SAMPLE_INLINE uint32_t max_of(uint32_t a, uint32_t b) {
    return bit_cast<uint32_t>(__hmax2_nan(as_pair(a), as_pair(b)));
  }

  static JAX_SAMPLE_INLINE float half_of(uint32_t pair, bool upper) {
    if (!kHalf) return __uint_as_float(upper ? pair & 0xffff0000 : pair << 16);
    return widen(Logit{uint16_t(upper ? pair >> 16 : pair)});
  }

  JAX_SAMPLE_INLINE float value(int token) const { return half_of(pairs[token / 2], token % 2); }

  JAX_SAMPLE_INLINE void keep(uint32_t bits) {
    constexpr uint32_t kForbidden = kHalf ? 0xfc00fc00 : 0xff80ff80;
#pragma unroll
    for (int at = 0; at < kPairs; ++at) {
      // Four bits become the signs of four bytes, and two of those each fill half a word.
      const uint32_t signs = at < 2 ? (bits & 0xf) * 0x10204080 : (bits & 0xf0) * 0x01020408;
      uint32_t allowed;
      asm("prmt.b32 %0, %1, 0, %2;" : "=r"(allowed) : "r"(signs), "r"(at % 2 ? 0xbbaa : 0x9988));
      pairs[at] = (pairs[at] & allowed) | (kForbidden & ~allowed);
    }
  }

  // Turns each float16 NaN into the one that is a NaN in bfloat16 too.
  JAX_SAMPLE_INLINE void unify_float16_nans() {
#pragma unroll
    for (uint32_t& pair : pairs) pair = Packet<Float16>::max_of(pair, 0xfc00fc00);
  }

  JAX_SAMPLE_INLINE void max_with(const Packet& other) {
#pragma unroll
    for (int at = 0; at < kPairs; ++at) pairs[at] = max_of(pairs[at], other.pairs[at]);
  }

  JAX_SAMPLE_INLINE float max() const {
    const uint32_t pair = max_of(max_of(pairs[0], pairs[1]), max_of(pairs[2], pairs[3]));
    return max_or_nan(half_of(pair, false), half_of(pair, true));
  }

  static JAX_SAMPLE_INLINE Threshold threshold_of(float value) {
    return 0x10001u * (kHalf ? __half_as_ushort(__float2half_ru(value))
                             : __bfloat16_as_ushort(__float2bfloat16_ru(value)));
  }

  static JAX_SAMPLE_INLINE uint32_t marks(const Packet* packets, Threshold threshold) {
    // A comparison fills each half of a word, so odd tokens first mark the upper half.
    uint32_t words[2] = {};
#pragma unroll
    for (int at = 0; at < kPacketsPerLoad * kPairs; ++at) {
      const uint32_t reached =
          __hge2_mask(as_pair(packets[at / kPairs].pairs[at % kPairs]), as_pair(threshold));
      words[at / 8] |= reached & 0x20001u << 2 * (at % 8);
    }
    return __byte_perm(words[0], words[1], 0x5410) | __byte_perm(words[0], words[1], 0x7632);
  }
};

// `first` must be on a 16-byte boundary.
template <class Logit>
JAX_SAMPLE_INLINE Packet<Logit> load_packet(const Logit* first) {
  return bit_cast<Packet<Logit>>(__ldg(reinterpret_cast<const uint4*>(first)));
}

// The same for any address, by words of 32 bits. It may also read one logit before and one after.
template <class Logit>
JAX_SAMPLE_INLINE Packet<Logit> load_unaligned_packet(const Logit* first) {
  const uint32_t odd_bytes = sizeof(Logit) == 2 ? reinterpret_cast<uintptr_t>(first) % 4 : 0;
  const auto* words = reinterpret_cast<const uint32_t*>(first - odd_bytes / 2);
  const uint32_t read[] = {__ldg(words), __ldg(words + 1), __ldg(words + 2), __ldg(words + 3),
                           odd_bytes ? __ldg(words + 4) : 0};
  const auto word = [&](int at) { return __funnelshift_r(read[at], read[at + 1], 8 * odd_bytes); };
  return bit_cast<Packet<Logit>>(uint4{word(0), word(1), word(2), word(3)});
}

// Reads only the tokens from number `begin` up to `end`, one by one. The others are -inf.
template <class Logit>
JAX_SAMPLE_INLINE Packet<Logit> load_packet_in_part(const Logit* first, int32_t begin,
                                                    int32_t end) {
  Packet<Logit> forbidden = {};
  forbidden.keep(0);
  if (end <= 0) return forbidden;
  struct Tokens {
    Logit of[Packet<Logit>::kTokens];
  } tokens = bit_cast<Tokens>(forbidden);
#pragma unroll
  for (int at = 0; at < Packet<Logit>::kTokens; ++at) {
    if (begin <= at && at < end) tokens.of[at] = first[at];
  }
  return bit_cast<Packet<Logit>>(tokens);
}

// A threshold for Packet::marks that lets through every token whose value is `least` or more. If
// the source has a transform, it may also let through a few that are just short of it.
template <class Source>
JAX_SAMPLE_INLINE auto packet_threshold(const Source& source, typename Source::Value least) {
  return Packet<typename Source::Stored>::threshold_of(source.transform.stored_threshold(least));
}

}  // namespace jax_sample::cuda
