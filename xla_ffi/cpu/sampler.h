// The CPU sampler: a batch's rows, spread over the caller's threads.
#pragma once

#include <functional>

#include "core/problem.h"
#include "cpu/loops.h"

namespace jax_sample::cpu {

struct ThreadPool {
  int64_t threads = 1;
  std::function<void(std::function<void()>)> schedule;
};

void solve_row(const Problem& problem, uint32_t row, const Loops& loops);

// Returns when every row is done. It never waits for a task that has not started, so it cannot
// deadlock on a busy pool, nor when it is called from one of the pool's own threads.
void solve(const Problem& problem, const Loops& loops, const ThreadPool& pool);

}  // namespace jax_sample::cpu
