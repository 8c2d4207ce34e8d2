// The route of many very short rows. Its results are those of solve_row.
#pragma once

#include "cpu/sampler.h"

namespace jax_sample::cpu {

bool short_rows_accept(const Problem& problem);

void solve_short_rows(const Problem& problem, const Loops& loops, const ThreadPool& pool);

}  // namespace jax_sample::cpu
