// The one order of a row's tokens: higher logit first, then lower index.
//
// A token's rank packs both into an integer that is greater for an earlier token. Every filter
// keeps a prefix of the order, so it comes down to a cut: the least rank that it keeps.
#pragma once

#include <type_traits>

#include "core/portable.h"

namespace jax_sample {

constexpr int32_t kLastIndex = INT32_MAX;

template <class Value>
struct Order {
  static constexpr bool kWide = sizeof(Value) == 8;
  using Key = std::conditional_t<kWide, uint64_t, uint32_t>;
  using Rank = std::conditional_t<kWide, uint128_t, uint64_t>;

  static constexpr Key kSign = Key(1) << (8 * sizeof(Key) - 1);
  static constexpr Value kLowestFinite = kWide ? -DBL_MAX : -FLT_MAX;

  static constexpr Rank kNothing = ~Rank(0);  // the cut that keeps no token

  // An integer that orders as the value does, with -0 equal to +0.
  static JAX_SAMPLE_INLINE Key key(Value value) {
    const Key bits = value == 0 ? 0 : bit_cast<Key>(value);
    return bits & kSign ? ~bits : bits | kSign;
  }

  // As `key`, with a NaN of either sign above everything, so that a maximum finds it.
  static JAX_SAMPLE_INLINE Key key_or_nan(Value value) {
    return value == value ? key(value) : ~Key(0);
  }

  static JAX_SAMPLE_INLINE Value value_of_key(Key key) {
    return bit_cast<Value>(key & kSign ? key ^ kSign : ~key);
  }

  static JAX_SAMPLE_INLINE Rank rank(Value value, int32_t index) {
    return Rank(key(value)) << 32 | uint32_t(kLastIndex - index);
  }

  static JAX_SAMPLE_INLINE Value value(Rank rank) { return value_of_key(Key(rank >> 32)); }
  static JAX_SAMPLE_INLINE int32_t index(Rank rank) { return kLastIndex - uint32_t(rank); }

  // The least value above that of `rank`. NaN above +inf.
  static JAX_SAMPLE_INLINE Value value_above(Rank rank) {
    return value_of_key(Key(rank >> 32) + 1);
  }

  // The cut that keeps every token of this value or more.
  static JAX_SAMPLE_INLINE Rank at_least(Value value) { return rank(value, kLastIndex); }
  // The greatest rank that a token of this value can have.
  static JAX_SAMPLE_INLINE Rank at_most(Value value) { return rank(value, 0); }
};

template <class Value>
using RankOf = typename Order<Value>::Rank;

// A stretch of the order, both ends included.
template <class Value>
struct Window {
  RankOf<Value> lowest, highest;

  JAX_SAMPLE_INLINE bool contains(RankOf<Value> rank) const {
    return lowest <= rank && rank <= highest;
  }
};

}  // namespace jax_sample
