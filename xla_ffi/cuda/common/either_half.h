// float16 logits in kernels that are compiled for bfloat16, which spares the build a third set.
//
// Both formats are a sign and a magnitude, so float16's bits have the right order even when they
// are read as bfloat16. Decoding them is therefore a transform, like the soft cap that follows it.
#pragma once

#include "core/edits.h"

namespace jax_sample::cuda {

struct EitherHalf : OptionalSoftCap {
  // This is how packets mark a forbidden token. In float16 it is a NaN, and so are the patterns
  // around it, which bfloat16 takes for numbers. The first pass has to look for those.
  static constexpr uint16_t kForbidden = 0xff80;

  bool is_float16;

#ifdef __CUDACC__
  JAX_SAMPLE_INLINE float decoded(float stored) const {
    const bool decodes = is_float16 && stored != -kInfinity;
    return decodes ? widen(Float16{uint16_t(__float_as_uint(stored) >> 16)}) : stored;
  }

  JAX_SAMPLE_INLINE float operator()(float stored) const {
    return OptionalSoftCap::operator()(decoded(stored));
  }

  // What the least stored logit of this value or more is read as.
  JAX_SAMPLE_INLINE float encoded(float value) const {
    const bool encodes = is_float16 && value > -kInfinity;
    return encodes ? widen(BFloat16{__half_as_ushort(__float2half_ru(value))}) : value;
  }

  JAX_SAMPLE_INLINE float stored_threshold(float value) const {
    return encoded(OptionalSoftCap::stored_threshold(value));
  }
#endif
};

template <class Source>
constexpr bool kMayBeFloat16 = std::is_same_v<decltype(Source::transform), EitherHalf>;

// The cluster kernel's source for a row with a soft cap or edits, and for float16's Gumbel token.
template <class Stored>
using GeneralSource = std::conditional_t<sizeof(Stored) == 2, EditedSource<BFloat16, EitherHalf>,
                                         EditedSource<Stored>>;

}  // namespace jax_sample::cuda
