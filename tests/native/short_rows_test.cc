#include "short_rows_test.h"

#include "cuda_job.h"

namespace jax_sample::test {
namespace {

void test_lanes(Checks& checks, Job& job, const char* what) {
  must(job.sort());
  const Results sorted = job.take_results();
  for (const int64_t lanes : {1, 4, 32}) {
    const cuda::LaunchOverrides overrides = {0, 0, 0, lanes};
    checks.expect(cuda::choose_route(job.problem, {}, overrides) == cuda::Route::kShort,
                  "the short route accepts the problem", job.problem);
    must(job.fuse(overrides));
    const std::string name = what + (" on at least " + std::to_string(lanes) + " lanes");
    checks.expect_same(job.take_results(), sorted, name.c_str(), job.problem);
  }
}

// Each step takes more away. The results that were not asked for must stay as they were.
void test_variants(Checks& checks, Job& job) {
  Problem& p = job.problem;
  // A list takes a pass for each token, so the route is meant for short ones.
  p.top_tokens.width = std::min(p.top_tokens.width, 40);
  p.top_logprobs.width = p.top_tokens.width;
  test_lanes(checks, job, "mixed filters");
  if (p.task == Task::kRandomSample) return;

  p.top_k = {}, p.top_p = p.min_p = {};
  test_lanes(checks, job, "no filter");
  if (p.task != Task::kCdfOrScore) return;

  p.key = {}, p.num_kept = {}, p.logprob = {}, p.top_tokens = {}, p.top_logprobs = {};
  if (p.kind == LogprobKind::kFiltered) p.temperature = {};
  checks.expect(cuda::is_plain_score(p), "the call is a plain score", p);
  test_lanes(checks, job, "a plain score");

  p.logits.axes = 0, p.entropy = {};
  test_lanes(checks, job, "a plain score of one shared row");
}

}  // namespace

void test_short_rows(Checks& checks, bool small) {
  // These have each count of lanes, whole and broken octets, and several tiles.
  std::vector<int32_t> vocabs = {2, 24, 203, 1032};
  if (!small) vocabs.insert(vocabs.end(), {1, 8, 13, 64, 100, 256, 300, 512, 1000, 3001, 8192});
  uint32_t seed = 0;
  const auto test = [&](LogitType type, Task task, Model model = {}) {
    if (type == LogitType::kFloat64) return;
    for (const int32_t vocab : vocabs) {
      // The last warp is never full.
      Job job(type, task, small || vocab > 1024 ? 2 * kStyles + 1 : 301, vocab, ++seed, model);
      test_variants(checks, job);
    }
  };
  for_each_kernel(test);
  for_each_further_kernel(test);
}

}  // namespace jax_sample::test
