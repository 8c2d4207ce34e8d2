#include "cpu/sampler.h"

#include <atomic>
#include <memory>
#include <thread>

#include "core/make_edits.h"
#include "core/rule.h"
#include "core/tree.h"
#include "cpu/passes.h"
#include "cpu/plain_scores.h"
#include "cpu/repeated_rows.h"
#include "cpu/short_rows.h"

namespace jax_sample::cpu {
namespace {

// Work is counted in tokens. Waking a thread takes about as long as kWorkPerThread of them.
constexpr int64_t kWorkPerRow = 1 << 9, kWorkPerClaim = 1 << 14, kWorkPerThread = 1 << 16;

struct Progress {
  std::atomic<int64_t> claimed{0}, finished{0};
};

void walk_trees(const Problem& problem, const Loops& loops, const ThreadPool& pool) {
  for_each_item(
      problem.batch.rows / tree_nodes(problem), problem.vocab.size, pool, [&](uint32_t sequence) {
        OneThread thread;
        uint32_t row = sequence * tree_nodes(problem);
        for (uint32_t depth = 0; row != kEndOfWalk; ++depth)
          row = follow(problem, sequence, row, depth, solve_row(problem, row, loops), thread);
      });
}

}  // namespace

int32_t solve_row(const Problem& problem, uint32_t number, const Loops& loops,
                  RowState<float>* state) {
  return with_edited_source(problem, problem.edits_of(number).count, [&](auto source) {
    using Source = decltype(source);
    Passes<Source> passes(problem.logits_of<Source>(number), loops);
    const Settings settings = problem.settings_of(number);
    StreamedRow row(passes, {passes.maximum(top_k_of(problem, settings) || problem.top_n())});
    const int32_t token = Rule<kTaskForAll<typename Source::Value>, decltype(row)>::apply(
        problem, number, row, settings);
    if constexpr (std::is_same_v<typename Source::Value, float>) {
      if (state) state->filter = row.state()->filter, state->kept = row.state()->kept;
    }
    return token;
  });
}

void for_each_item(int64_t items, int64_t item_tokens, const ThreadPool& pool,
                   const std::function<void(uint32_t)>& work) {
  const int64_t item_work = std::min<int64_t>(item_tokens, INT32_MAX) + kWorkPerRow;
  const int64_t threads = std::min({pool.threads, items, items * item_work / kWorkPerThread});
  if (threads <= 1) {
    for (int64_t item = 0; item < items; ++item) work(item);
    return;
  }

  // A task that starts after the call has returned finds no item to claim, and so touches only
  // `progress`, which it keeps alive.
  const auto progress = std::make_shared<Progress>();
  const int64_t claim = kWorkPerClaim / item_work + 1;
  const auto drain = [progress, items, claim, work = &work] {
    for (int64_t first; (first = progress->claimed.fetch_add(claim)) < items;) {
      const int64_t end = std::min(first + claim, items);
      for (int64_t item = first; item < end; ++item) (*work)(item);
      progress->finished += end - first;
    }
  };
  for (int64_t helper = 1; helper < threads; ++helper) pool.schedule(drain);
  drain();
  // What is left is at most one claim a thread: shorter than a sleep and a wake-up.
  while (progress->finished < items) std::this_thread::yield();
}

void make_edits(const Problem& problem, const ThreadPool& pool) {
  constexpr int64_t kWorkPerEdit = 32;
  const EditRecords& records = problem.edit_records;
  if (!records.data) return;
  for_each_item(problem.batch.rows_in(records.axes), kWorkPerEdit * records.capacity, pool,
                [&](uint32_t place) {
                  OneThread thread;
                  EditMaker<OneThread>::run(problem, place, thread);
                });
}

void solve(const Problem& problem, const Loops& loops, const ThreadPool& pool) {
  make_edits(problem, pool);
  if (problem.parents) return walk_trees(problem, loops, pool);
  if (plain_scores_accept(problem)) return solve_plain_scores(problem, loops, pool);
  // The short route ranks a row again for each draw from it, in time that grows as the square of
  // its length. Only in the shortest rows is that cheaper than sharing one selection.
  const bool ranking_is_slow = (problem.top_k || problem.top_p) && problem.vocab.size > 32;
  const bool is_repeated = repeated_rows_accept(problem);
  if (short_rows_accept(problem) && !(is_repeated && ranking_is_slow))
    return solve_short_rows(problem, loops, pool);
  if (is_repeated) return solve_repeated_rows(problem, loops, pool);
  for_each_item(problem.batch.rows, problem.vocab.size, pool,
                [&](uint32_t row) { solve_row(problem, row, loops); });
}

}  // namespace jax_sample::cpu
