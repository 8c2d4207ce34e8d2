// The route of calls that only score given tokens in many short rows, with no filter. Such a row
// has so little work that the Rule's questions and one scalar logarithm would take most of its
// time. Its results are those of solve_row.
#pragma once

#include "cpu/sampler.h"

namespace jax_sample::cpu {

bool plain_scores_accept(const Problem& problem);

void solve_plain_scores(const Problem& problem, const Loops& loops, const ThreadPool& pool);

}  // namespace jax_sample::cpu
