// The one order of a row's tokens: higher logit first, then lower index.
// A token's sort key packs both into one integer, which is greater for an earlier token. No two
// tokens of a row have the same key. Every filter keeps a prefix of the order, so it comes down to
// a cut: the least key that it keeps.
#pragma once

#include <type_traits>

#include "core/portable.h"

namespace jax_sample {

constexpr int32_t kLastIndex = INT32_MAX;

template <class Value>
struct Order {
  static constexpr bool kWide = sizeof(Value) == 8;
  using Bits = std::conditional_t<kWide, uint64_t, uint32_t>;
  using SortKey = std::conditional_t<kWide, uint128_t, uint64_t>;

  static constexpr Bits kSign = Bits(1) << (8 * sizeof(Bits) - 1);
  static constexpr Value kLowestFinite = kWide ? -DBL_MAX : -FLT_MAX;

  static constexpr SortKey kNothing = ~SortKey(0);  // the cut that keeps no token

  // An integer that orders as the value does, with -0 equal to +0.
  static JAX_SAMPLE_INLINE Bits bits(Value value) {
    const Bits raw = value == 0 ? 0 : bit_cast<Bits>(value);
    return raw & kSign ? ~raw : raw | kSign;
  }

  // As `bits`, with a NaN of either sign above everything, so that a maximum finds it.
  static JAX_SAMPLE_INLINE Bits bits_or_nan(Value value) {
    return value == value ? bits(value) : ~Bits(0);
  }

  static JAX_SAMPLE_INLINE Value value_of_bits(Bits bits) {
    return bit_cast<Value>(bits & kSign ? bits ^ kSign : ~bits);
  }

  static JAX_SAMPLE_INLINE SortKey sort_key(Value value, int32_t index) {
    return SortKey(bits(value)) << 32 | uint32_t(kLastIndex - index);
  }

  static JAX_SAMPLE_INLINE Value value(SortKey key) { return value_of_bits(Bits(key >> 32)); }
  static JAX_SAMPLE_INLINE int32_t index(SortKey key) { return kLastIndex - uint32_t(key); }

  // The least value above that of `key`. It is NaN above +inf.
  static JAX_SAMPLE_INLINE Value value_above(SortKey key) {
    return value_of_bits(Bits(key >> 32) + 1);
  }

  // The cut that keeps every token of this value or more.
  static JAX_SAMPLE_INLINE SortKey at_least(Value value) { return sort_key(value, kLastIndex); }
  // The greatest key that a token of this value can have.
  static JAX_SAMPLE_INLINE SortKey at_most(Value value) { return sort_key(value, 0); }
};

template <class Value>
using SortKeyOf = typename Order<Value>::SortKey;

// The order in which a row's first tokens must be listed.
enum class ListOrder { kRank, kAny };

// A range of sort keys, with both ends included.
template <class Value>
struct Window {
  SortKeyOf<Value> lowest, highest;

  JAX_SAMPLE_INLINE bool contains(SortKeyOf<Value> key) const {
    return lowest <= key && key <= highest;
  }
};

}  // namespace jax_sample
