// A row whose stored type and soft cap are looked up at each load. Code that reads few tokens, or
// is not meant to be fast, takes this in place of a LogitSource, and is compiled once.
#pragma once

#include "core/problem.h"

namespace jax_sample {

// These are the logits before any edits.
template <class Value>
struct AnyLogits {
  const Problem& problem;
  uint32_t row;
  int32_t size = problem.vocab.size;

  JAX_SAMPLE_INLINE bool has(int32_t token) const { return uint32_t(token) < uint32_t(size); }

  JAX_SAMPLE_INLINE Value at(uint32_t token) const {
    if constexpr (Order<Value>::kWide) return stored<double>(token);
    const float logit = problem.type == LogitType::kFloat16    ? stored<Float16>(token)
                        : problem.type == LogitType::kBFloat16 ? stored<BFloat16>(token)
                                                               : stored<float>(token);
    return OptionalSoftCap{problem.soft_cap}(logit);
  }

  template <int kCount>
  JAX_SAMPLE_INLINE void read(uint32_t first, uint32_t marks, Value (&logits)[kCount]) const {
    for (int run = 0; run < kCount; ++run)
      logits[run] = marks >> run & 1 ? at(first + run) : -kInfinity;
  }

  template <class Stored>
  JAX_SAMPLE_INLINE Value stored(uint32_t token) const {
    return problem.logits_of<LogitSource<Stored>>(row).at(token);
  }
};

}  // namespace jax_sample
