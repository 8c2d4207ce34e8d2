// One row of logits, and the one place where a stored logit becomes the value that the rule sees.
#pragma once

#include "core/logit.h"

namespace jax_sample {

// One row of a grammar engine's mask.
struct Bitmask {
  const uint32_t* words;
  int32_t word_count;  // negative if the call has no mask

  JAX_SAMPLE_INLINE bool present() const { return word_count >= 0; }

  JAX_SAMPLE_INLINE uint32_t word(uint32_t number) const {
    return number < uint32_t(word_count) ? words[number] : 0;
  }

  JAX_SAMPLE_INLINE bool allows(uint32_t token) const {
    return !present() || (word(token / 32) >> (token % 32) & 1);
  }
};

// A transform turns a stored logit into the value that is compared and weighed. It must never
// decrease, and must leave -inf and NaN as they are. Kernels can then find maxima and prune on the
// stored values, two 16-bit logits an instruction, and transform only what is left.
//
// This is the transform of plain logits.
struct Identity {
  // Without a cap, nothing that reaches a stored_threshold falls short of its value.
  static JAX_SAMPLE_INLINE bool is_uncapped() { return true; }

  template <class Value>
  JAX_SAMPLE_INLINE Value operator()(Value stored) const {
    return stored;
  }

  // Every stored logit that is transformed to `value` or more is at least this.
  template <class Value>
  JAX_SAMPLE_INLINE Value stored_threshold(Value value) const {
    return value;
  }
};

template <class StoredType, class Transform = Identity>
struct LogitSource {
  using Stored = StoredType;
  using Value = ValueOf<Stored>;
  static constexpr bool kPlain = std::is_same_v<Transform, Identity>;
  static constexpr bool kEdited = false;  // see core/edits.h

  const Stored* data;
  int32_t size;
  Bitmask mask;
  Transform transform;

  JAX_SAMPLE_INLINE bool has(int32_t token) const { return uint32_t(token) < uint32_t(size); }

  // The value of the logit at `address`, whatever the mask says. Hot loops keep a base address of
  // their own, which spares them 64-bit arithmetic for each token.
  JAX_SAMPLE_INLINE Value load(const Stored* address) const { return transform(widen(*address)); }

  // A token's value, or -inf if the mask forbids it.
  JAX_SAMPLE_INLINE Value at(uint32_t token) const {
    const Value value = load(data + token);
    return mask.allows(token) ? value : -kInfinity;
  }

  // The same for a run of tokens, whose loads overlap. Those whose bit in `marks` is clear are
  // -inf.
  template <int kCount>
  JAX_SAMPLE_INLINE void read(uint32_t first, uint32_t marks, Value (&logits)[kCount]) const {
    const Stored* run = data + first;
    for (int at = 0; at < kCount; ++at) logits[at] = marks >> at & 1 ? load(run + at) : -kInfinity;
    if (!mask.present()) return;
    for (int at = 0; at < kCount; ++at) {
      if (!mask.allows(first + at)) logits[at] = -kInfinity;
    }
  }
};

}  // namespace jax_sample
