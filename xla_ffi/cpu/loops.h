// The vector loops. loops.cc is compiled once for each instruction set, and all give the same bits.
#pragma once

#include "core/draw.h"
#include "core/edits.h"
#include "cpu/row_group.h"

namespace jax_sample::cpu {

// Loops take a tile of a row at a time: a multiple of kTileStep tokens, at most kTile.
constexpr int32_t kTile = 2048;
constexpr int32_t kTileStep = 64;
// Loops write whole vectors, so their outputs need this many spare entries.
constexpr int32_t kSpare = 16;

// A logit's sign and magnitude as one signed integer, so that 16-bit logits are compared as they
// are.
template <class Logit>
using Signed = std::conditional_t<sizeof(Logit) == 2, int16_t,
                                  std::conditional_t<sizeof(Logit) == 4, int32_t, int64_t>>;

template <class Logit>
constexpr Signed<Logit> kMagnitudeBits =
    Signed<Logit>((uint64_t(1) << (8 * sizeof(Logit) - 1)) - 1);

template <class Logit>
constexpr Signed<Logit> kInfinityBits =
    Signed<Logit>(std::is_same_v<Logit, Float16>    ? 0x7c00
                  : std::is_same_v<Logit, BFloat16> ? 0x7f80
                  : std::is_same_v<Logit, float>    ? 0x7f800000
                                                    : 0x7ff0000000000000);

// From a logit's bits to its Signed form, and back. Takes scalars or vectors.
template <class Logit, class Integers>
JAX_SAMPLE_INLINE Integers flip_negatives(Integers x) {
  return x ^ ((x >> (8 * int(sizeof(Logit)) - 1)) & kMagnitudeBits<Logit>);
}

template <class Logit>
JAX_SAMPLE_INLINE Logit logit_of(Signed<Logit> x) {
  return bit_cast<Logit>(Signed<Logit>(flip_negatives<Logit>(x)));
}

template <class Logit>
struct TypedLoops {
  // Copies the tile, with -inf for the tokens whose bit in `words` is clear.
  void (*forbid)(const Logit* tile, int32_t size, const uint32_t* words, Logit* out);
  // The greatest logit, or NaN if any is.
  ValueOf<Logit> (*maximum)(const Logit* tile, int32_t size);
  // Raises maxima[i] to tile[i]. Returns whether the tile has a NaN.
  bool (*update_maxima)(const Logit* tile, int32_t size, Signed<Logit>* maxima);
  Signed<Logit> (*greatest)(const Signed<Logit>* maxima, int32_t size);
  // Writes the offsets of the tokens that reach `threshold`, and returns their number.
  int32_t (*collect)(const Logit* tile, int32_t size, Signed<Logit> threshold, uint16_t* offsets);

  // The loops from here on are null for float64.

  // Widens the tile, and applies any cap. Stored logits under `least` may become -inf instead.
  void (*transform)(const Logit* tile, int32_t size, OptionalSoftCap cap, float least, float* out);
  // Sums over the tokens above `value`, and those equal to it up to offset `last`. The surprisal is
  // 0 unless it is asked for.
  SoftmaxSums (*sum)(const Logit* tile, int32_t size, float value, int32_t last,
                     const Scale<float>& scale, bool with_surprisal);
  // Sums over all tokens, and need not count them.
  SoftmaxSums (*sum_all)(const Logit* tile, int32_t size, const Scale<float>& scale,
                         bool with_surprisal);
  // Only counts the tokens that `sum` takes.
  uint32_t (*count)(const Logit* tile, int32_t size, float value, int32_t last);
  // The offset at which the running weight of those tokens first exceeds `target`. If it never
  // does, this returns -1 and takes their weight off `target`.
  int32_t (*find_weight)(const Logit* tile, int32_t size, float value, int32_t last,
                         const Scale<float>& scale, Weight& target);
  // Keeps the offsets of the tokens whose noise may take them to `score`, and returns their number.
  // The tile starts at token `first`.
  int32_t (*filter_by_noise)(const Logit* tile, uint32_t first, uint16_t* offsets, int32_t count,
                             const Draw& draw, float score);
};

struct Loops : TypedLoops<Float16>, TypedLoops<BFloat16>, TypedLoops<float>, TypedLoops<double> {
  // Each of these fills in the members of a RowGroup that name it.
  void (*find_maxima)(RowGroup& group);
  void (*sum_rows)(RowGroup& group, float unit, bool with_surprisal);
  void (*weigh_rows)(const RowGroup& group, const RowGroup::Scales& scales, float unit,
                     RowGroup::PerToken& weights);
  void (*rank_rows)(RowGroup& group);
  void (*log_totals)(RowGroup& group, float unit);
  void (*draw_rows)(RowGroup& group, const Noise& noise);
};

}  // namespace jax_sample::cpu
