// Which rows of a batch a RowGroup holds, and how they get there.
#pragma once

#include <algorithm>

#include "cpu/sampler.h"

namespace jax_sample::cpu {

struct GroupRows {
  uint32_t first;
  int32_t count;

  // A batch with fewer rows would leave most lanes idle.
  static bool are_enough(const Problem& p) { return p.batch.rows >= RowGroup::kRows / 2; }

  // Calls solve(rows) for each group of the batch.
  template <class Solve>
  static void for_each(const Problem& p, const ThreadPool& pool, Solve solve) {
    const int64_t groups = (int64_t(p.batch.rows) - 1) / RowGroup::kRows + 1;
    for_each_item(groups, 2 * RowGroup::kRows * (p.vocab.size + 16), pool, [&](uint32_t group) {
      const uint32_t first = group * RowGroup::kRows;
      solve(GroupRows{first, int32_t(std::min<uint32_t>(p.batch.rows - first, RowGroup::kRows))});
    });
  }

  // The last row also fills the lanes that are left over.
  uint32_t number_of(int32_t row) const { return first + std::min(row, count - 1); }

  void load_logits(const Problem& p, RowGroup& group) const {
    group.vocab = p.vocab.size;
    with_source<CappedSource>(p, false, [&](auto any) {
      using Source = decltype(any);
      const typename Source::Stored* starts[RowGroup::kRows];
      for (int32_t row = 0; row < RowGroup::kRows; ++row)
        starts[row] = p.logits_of<Source>(number_of(row)).data;
      const Source logits = p.logits_of<Source>(first);
      for (int32_t token = 0; token < logits.size; ++token) {
#pragma GCC unroll 8
        for (int32_t row = 0; row < RowGroup::kRows; ++row)
          group.logits[token][row] = logits.load(starts[row] + token);
      }
    });
    for (int32_t row = 0; p.bitmask && row < RowGroup::kRows; ++row) {
      const Bitmask mask = p.bitmask_of(number_of(row));
      for (int32_t token = 0; token < group.vocab; ++token) {
        if (!mask.allows(token)) group.logits[token][row] = -kInfinity;
      }
    }
  }
};

}  // namespace jax_sample::cpu
