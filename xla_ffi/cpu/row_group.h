// Rows that are too short to fill a vector, side by side, so that each takes one lane of it.
#pragma once

#include "core/weights.h"

namespace jax_sample::cpu {

struct alignas(64) RowGroup {
  static constexpr int32_t kRows = 32, kMostVocab = 64;

  using PerToken = float[kMostVocab][kRows];

  // The members of each row's Scale that depend on a temperature.
  struct Scales {
    float shrink[kRows], rate[kRows];

    void set(int32_t row, float temperature) {
      const Scale<float> scale(0, temperature, 0);
      shrink[row] = scale.shrink, rate[row] = scale.rate;
    }
  };

  PerToken logits;
  Scales softmax_scales, filter_scales, draw_scales;
  uint32_t key0[kRows], key1[kRows], upper_counter[kRows], lower_counter[kRows];

  // From find_maxima, which comes first. A maximum is NaN if any logit of its row is.
  float maximum[kRows];
  // From sum_rows.
  Weight total[kRows], surprisal[kRows];
  // From weigh_rows: the weights on two of the scales, before they are rounded.
  PerToken filter_weights, draw_weights;
  // From rank_rows: each token's position in its row's order.
  int32_t positions[kMostVocab][kRows];
  // From log_totals: Scale::log_of the total, or NaN if that is too close to call.
  float log_total[kRows];
  // From draw_rows: the token that "low" noise draws with no filter, or -1 if two are too close.
  int32_t winner[kRows];

  int32_t vocab;
};

}  // namespace jax_sample::cpu
