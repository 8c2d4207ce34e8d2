#include "cpu/sampler.h"

#include <atomic>
#include <memory>
#include <thread>

#include "core/rule.h"
#include "cpu/passes.h"

namespace jax_sample::cpu {
namespace {

// Work is counted in tokens. Waking a thread takes about as long as kWorkPerThread of them.
constexpr int64_t kWorkPerRow = 1 << 9, kWorkPerClaim = 1 << 14, kWorkPerThread = 1 << 16;

struct Progress {
  std::atomic<int64_t> claimed{0}, finished{0};
};

}  // namespace

void solve_row(const Problem& problem, uint32_t number, const Loops& loops) {
  with_source(problem, [&](auto source) {
    using Source = decltype(source);
    Passes<Source> passes(problem.logits_of<Source>(number), loops);
    StreamedRow row(passes, {passes.maximum()});
    with_task<Source>(problem.task, [&](auto task) {
      Rule<decltype(task)::value, decltype(row)>::apply(problem, number, row,
                                                        problem.settings_of(number));
    });
  });
}

void solve(const Problem& problem, const Loops& loops, const ThreadPool& pool) {
  const int64_t rows = problem.batch.rows, row_work = problem.vocab.size + kWorkPerRow;
  const int64_t threads = std::min({pool.threads, rows, rows * row_work / kWorkPerThread});
  if (threads <= 1) {
    for (int64_t row = 0; row < rows; ++row) solve_row(problem, row, loops);
    return;
  }

  // A task that starts after the call has returned finds no row to claim, and so touches only
  // `progress`, which it keeps alive.
  const auto progress = std::make_shared<Progress>();
  const int64_t claim = kWorkPerClaim / row_work + 1;
  const auto drain = [progress, rows, claim, problem = &problem, loops = &loops] {
    for (int64_t first; (first = progress->claimed.fetch_add(claim)) < rows;) {
      const int64_t end = std::min(first + claim, rows);
      for (int64_t row = first; row < end; ++row) solve_row(*problem, row, *loops);
      progress->finished += end - first;
    }
  };
  for (int64_t helper = 1; helper < threads; ++helper) pool.schedule(drain);
  drain();
  // What is left is at most one claim a thread: shorter than a sleep and a wake-up.
  while (progress->finished < rows) std::this_thread::yield();
}

}  // namespace jax_sample::cpu
