// A row's edits: the tokens that a bias or a penalty changes, with their final values.
//
// Edits do not keep the order of the logits, so they cannot be a transform. But they touch few
// tokens. A step before the sampler, core/make_edits.h, lists those in a workspace. The passes then
// skip the listed tokens in the row, as if they were masked, and go through the list besides.
#pragma once

#include "core/logit_source.h"
#include "core/soft_cap.h"

namespace jax_sample {

struct alignas(8) Edit {
  int32_t token;
  float value;
};

// What make_edits adds up for one biased token. It needs them only while it runs.
struct alignas(16) BiasSums {
  uint64_t total;    // in fixed point, on the scale of `largest`
  uint32_t largest;  // see bias_magnitude
  int32_t token;
};

// Where the parts of a row's record start, in 32-bit words. The first word is the number of edits.
// If that is 0, nothing else has been written.
//
// Exported programs store the size, so it must never grow under the same FFI target name.
struct EditLayout {
  static constexpr uint32_t kBits = 4;  // a bit for each token, set if it is edited

  uint32_t words;  // in the bits

  constexpr JAX_SAMPLE_ANYWHERE explicit EditLayout(int32_t vocab)
      : words((uint32_t(vocab) + 127) / 128 * 4) {}

  // For each word of bits that is not 0, how many edits come before it.
  constexpr JAX_SAMPLE_ANYWHERE uint32_t ranks() const { return kBits + words; }
  // The edits, in order of token.
  constexpr JAX_SAMPLE_ANYWHERE uint32_t list() const { return kBits + 2 * words; }
  constexpr JAX_SAMPLE_ANYWHERE uint64_t sums(uint64_t capacity) const {
    return list() + (capacity + 1) / 2 * 4;
  }
  constexpr JAX_SAMPLE_ANYWHERE uint64_t size(uint64_t capacity, uint64_t biases) const {
    return sums(capacity) + 4 * biases;
  }
};

struct Edits {
  const uint32_t* record;
  uint32_t count;
  EditLayout layout{0};

  // These four need a count above 0.
  JAX_SAMPLE_INLINE Bitmask bits() const {
    return {record + EditLayout::kBits, int32_t(layout.words)};
  }
  JAX_SAMPLE_INLINE const Edit* list() const {
    return reinterpret_cast<const Edit*>(record + layout.list());
  }
  // An edited token's position in the list.
  JAX_SAMPLE_INLINE uint32_t position(uint32_t token) const {
    const uint32_t earlier = bits().words[token / 32] & ((1u << token % 32) - 1);
    return record[layout.ranks() + token / 32] + count_bits(earlier);
  }
  JAX_SAMPLE_INLINE float value(uint32_t token) const { return list()[position(token)].value; }

  JAX_SAMPLE_INLINE bool has(uint32_t token) const {
    return count && (bits().words[token / 32] >> token % 32 & 1);
  }
};

// A transform that is chosen when the kernel runs.
struct OptionalSoftCap {
  SoftCap soft_cap;

  JAX_SAMPLE_INLINE bool is_uncapped() const { return !soft_cap.cap; }

  JAX_SAMPLE_INLINE float operator()(float stored) const {
    return is_uncapped() ? stored : soft_cap(stored);
  }

#ifdef __CUDACC__
  JAX_SAMPLE_INLINE float stored_threshold(float value) const {
    return is_uncapped() ? value : soft_cap.stored_threshold(value);
  }
#endif
};

template <class Stored>
using CappedSource = LogitSource<Stored, OptionalSoftCap>;

// A row that may have a soft cap, edits or both. One type for all of those keeps the build short.
template <class Stored, class Transform = OptionalSoftCap>
struct EditedSource : LogitSource<Stored, Transform> {
  using Unedited = LogitSource<Stored, Transform>;
  static constexpr bool kEdited = true;

  Edits edits;

  JAX_SAMPLE_INLINE float at(uint32_t token) const {
    const float unedited = Unedited::at(token);
    return edits.has(token) ? edits.value(token) : unedited;
  }

  template <int kCount>
  JAX_SAMPLE_INLINE void read(uint32_t first, uint32_t marks, float (&logits)[kCount]) const {
    Unedited::read(first, marks, logits);
    if (!edits.count) return;
    for (int at = 0; at < kCount; ++at) {
      if ((marks >> at & 1) && edits.has(first + at)) logits[at] = edits.value(first + at);
    }
  }
};

}  // namespace jax_sample
