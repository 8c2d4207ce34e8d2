// A call that is_plain_score has no cut and no token for the Rule to find. In a short row it has so
// little work for each token that the Rule's questions would take half of its time.
#pragma once

#include "core/results.h"

namespace jax_sample::cuda {

JAX_SAMPLE_INLINE Settings plain_score_settings(const Problem& p, uint32_t number) {
  Settings settings;
  if (p.temperature) settings.temperature = *p.row_of</*kFlat=*/true>(p.temperature, number, 1);
  return settings;
}

// Goes straight to the few results that such a call can have, and gives them the bits that
// ResultWriter does. `Row` is as the Rule's.
template <class Row>
JAX_SAMPLE_INLINE void write_plain_score(const Problem& p, uint32_t number, Row& row,
                                         const Settings& settings) {
  const int32_t width = max(p.scored_tokens.width, 0);
  const int32_t* const tokens = p.row_of</*kFlat=*/true>(p.scored_tokens, number, width);
  if (row.lane() == 0) p.token.set(number, -1);
  if (!is_valid(settings, row.maximum())) {
    return ResultWriter<Task::kCdfOrScore, Row>(p, number, row).write_invalid();
  }

  const Scale<float> scale(row.maximum(), logprob_temperature(p, settings), p.vocab.weight_unit);
  const SoftmaxSums sums = row.softmax_sums(scale, {bool(p.entropy), false});
  const float log_total = scale.log_of(sums.total);
  if (row.lane() == 0) {
    p.row_max.set(number, row.maximum() + 0.0f);  // The sum turns -0 into 0.
    p.log_total.set(number, log_total);
    if (p.entropy) p.entropy.set(number, sums.entropy(log_total));
  }
  const auto exists = [&](uint32_t token) { return token < uint32_t(p.vocab.size); };
#pragma unroll 1
  for (uint32_t at = row.lane(); at < width; at += row.lanes()) {
    const int32_t token = tokens[at];
    p.scored_logprobs.set(number, at, exists(token) ? scale.z(row.at(token)) - log_total : kNaN);
  }
  // On the tiled route, the tiles have already added up the ranks.
  if constexpr (Row::kSelects) {
#pragma unroll 1
    for (int32_t at = 0; at < p.scored_ranks.width; ++at) {
      const int32_t token = tokens[at];
      const int32_t rank =
          exists(token) ? row.count_kept(Order<float>::sort_key(row.at(token), token)) : 0;
      if (row.lane() == 0) p.scored_ranks.set(number, at, rank);
    }
  }
}

}  // namespace jax_sample::cuda
