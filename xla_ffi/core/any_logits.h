// A row whose stored type and soft cap are looked up at each load. Code that reads few tokens, or
// is not meant to be fast, takes this in place of a LogitSource, and is compiled once.
#pragma once

#include "core/problem.h"

namespace jax_sample {

// These are the logits before any edits.
template <class Value>
struct AnyLogits {
  const void* data;
  Bitmask mask;
  int32_t size;
  LogitType type;
  OptionalSoftCap soft_cap;

  JAX_SAMPLE_INLINE AnyLogits(const Problem& p, uint32_t row)
      : mask(p.bitmask_of(row)), size(p.vocab.size), type(p.type), soft_cap{p.soft_cap} {
    const uint32_t bytes = Order<Value>::kWide ? 8 : type == LogitType::kFloat32 ? 4 : 2;
    data = static_cast<const char*>(p.logits.data) +
           p.batch.place(row, p.logits.axes) * p.vocab.row_stride * bytes;
  }

  JAX_SAMPLE_INLINE bool has(int32_t token) const { return uint32_t(token) < uint32_t(size); }

  JAX_SAMPLE_INLINE Value at(uint32_t token) const {
    if constexpr (Order<Value>::kWide) {
      return LogitSource<double>{static_cast<const double*>(data), size, mask}.at(token);
    } else {
      const float logit = type == LogitType::kFloat16    ? stored<Float16>(token)
                          : type == LogitType::kBFloat16 ? stored<BFloat16>(token)
                                                         : stored<float>(token);
      return mask.allows(token) ? soft_cap(logit) : -kInfinity;
    }
  }

  template <int kCount>
  JAX_SAMPLE_INLINE void read(uint32_t first, uint32_t marks, Value (&logits)[kCount]) const {
    for (int run = 0; run < kCount; ++run)
      logits[run] = marks >> run & 1 ? at(first + run) : -kInfinity;
  }

  // The same row, for a caller that has looked at `type`.
  template <class Stored>
  JAX_SAMPLE_INLINE LogitSource<Stored, OptionalSoftCap> as() const {
    return {static_cast<const Stored*>(data), size, mask, soft_cap};
  }

 private:
  template <class Stored>
  JAX_SAMPLE_INLINE float stored(uint32_t token) const {
    return widen(static_cast<const Stored*>(data)[token]);
  }
};

}  // namespace jax_sample
