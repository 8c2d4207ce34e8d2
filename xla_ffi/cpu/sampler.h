// The CPU sampler: a batch's rows, spread over the caller's threads.
#pragma once

#include <functional>

#include "core/problem.h"
#include "core/row_state.h"
#include "cpu/loops.h"

namespace jax_sample::cpu {

struct ThreadPool {
  int64_t threads = 1;
  std::function<void(std::function<void()>)> schedule;
};

// Calls work(item) for each item, which takes about as long as `item_tokens` tokens do.
//
// Returns when every item is done. It never waits for a task that has not started, so it cannot
// deadlock on a busy pool, nor when it is called from one of the pool's own threads.
void for_each_item(int64_t items, int64_t item_tokens, const ThreadPool& pool,
                   const std::function<void(uint32_t)>& work);

// Makes the records of a problem that has a workspace of edits. This must come before its rows.
void make_edits(const Problem& problem, const ThreadPool& pool);

// The route that takes every call. It returns the token. For a valid row of Task::kCdfOrScore, it
// leaves the maximum and the cut in `state`, if that is given.
int32_t solve_row(const Problem& problem, uint32_t row, const Loops& loops,
                  RowState<float>* state = nullptr);

// Makes the edits, and then solves all rows by the fastest route that accepts the call.
void solve(const Problem& problem, const Loops& loops, const ThreadPool& pool);

}  // namespace jax_sample::cpu
