// The route of many Gumbel draws from each row of logits, which selects the row's cut once for
// them all. Its results are those of solve_row.
#pragma once

#include "cpu/sampler.h"

namespace jax_sample::cpu {

bool repeated_rows_accept(const Problem& problem);

void solve_repeated_rows(const Problem& problem, const Loops& loops, const ThreadPool& pool);

}  // namespace jax_sample::cpu
