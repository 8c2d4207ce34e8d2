// What a row's settings mean. Every route asks these functions, and restates none of them.
#pragma once

#include "core/problem.h"

namespace jax_sample {

// `maximum` is the row's, and is NaN if any logit is.
template <class Value>
JAX_SAMPLE_INLINE bool is_valid(const Settings& s, Value maximum) {
  return maximum > -kInfinity && s.temperature >= 0 && s.top_p >= 0 && s.min_p >= 0 &&
         s.min_p <= 1 && s.random_val >= 0 && s.random_val <= 1;
}

// Subnormal settings count as zero, as they do anyway on XLA's CPU threads.
JAX_SAMPLE_INLINE bool is_zero(float setting) { return setting < FLT_MIN; }

JAX_SAMPLE_INLINE bool is_greedy(const Settings& s) {
  return is_zero(s.temperature) || s.top_k == 1 || is_zero(s.top_p) || is_zero(s.random_val);
}

// Returns 0 if top-k is off.
JAX_SAMPLE_INLINE int32_t top_k_of(const Problem& problem, const Settings& s) {
  return s.top_k < problem.vocab.size ? max(s.top_k, 0) : 0;
}

JAX_SAMPLE_INLINE bool keeps_all(const Problem& problem, const Settings& s) {
  return !is_greedy(s) && !top_k_of(problem, s) && s.top_p >= 1 && is_zero(s.min_p);
}

JAX_SAMPLE_INLINE float draw_temperature(const Settings& s) {
  return is_zero(s.temperature) ? 1 : s.temperature;
}

JAX_SAMPLE_INLINE float filter_temperature(const Problem& problem, const Settings& s) {
  return problem.temperature_last ? 1 : draw_temperature(s);
}

JAX_SAMPLE_INLINE float logprob_temperature(const Problem& problem, const Settings& s) {
  return problem.kind == LogprobKind::kRaw ? 1 : draw_temperature(s);
}

// The least z that min-p keeps, at the filters' temperature.
JAX_SAMPLE_INLINE float min_p_least_z(const Settings& s) {
  return is_zero(s.min_p) ? -kInfinity : accurate_log(s.min_p);
}

}  // namespace jax_sample
