// The CUDA routes, without XLA, which must agree with the sort bit for bit. They all run the same
// Rule and SortedRow, so this tests their passes; the Python suite tests the rule against its
// oracle.
//
//   plans_test [--small]     --small is quick enough for compute-sanitizer
#include <future>
#include <string_view>

#include "cpu_runner.h"
#include "cuda/verify/launch.h"
#include "cuda_job.h"
#include "early_reader.h"
#include "short_rows_test.h"
#include "soft_cap_check.h"
#include "step_cases.h"

namespace jax_sample::test {
namespace {

void test_agreement(Checks& checks, Job& job, const std::vector<cuda::LaunchOverrides>& shapes) {
  must(job.sort());
  const Results sorted = job.take_results();
  for (const cuda::LaunchOverrides shape : shapes) {
    must(job.fuse(shape));
    const std::string what = "fused on " + std::to_string(shape.cluster_blocks) + " x " +
                             std::to_string(shape.block_threads);
    checks.expect_same(job.take_results(), sorted, what.c_str(), job.problem);
  }
  must(cudaMemsetAsync(job.workspace, 0xff, job.sort_plan.workspace_size(), job.stream));
  must(job.sort());
  checks.expect_same(job.take_results(), sorted, "a workspace full of garbage", job.problem);
}

void test_tiles(Checks& checks, Job& job) {
  const Workspaces workspaces = job.tile_workspaces();
  checks.expect(cuda::choose_route(job.problem, workspaces, {0, 0, 1}) != cuda::Route::kCluster,
                "a tiled route accepts the problem", job.problem);
  must(job.sort());
  const Results sorted = job.take_results();
  for (const cuda::LaunchOverrides shape :
       {cuda::LaunchOverrides{0, 0, 1}, {0, 0, 4}, {0, 1, 16}}) {
    must(job.fuse(shape, workspaces));
    const std::string what = "blocks of " + std::to_string(shape.block_tiles) + " tiles";
    checks.expect_same(job.take_results(), sorted, what.c_str(), job.problem);
  }
}

// Rows with no cut to select. The results that were not asked for must stay as they were.
void test_tiled_routes(Checks& checks, Job& job) {
  Problem& p = job.problem;
  p.top_k = {}, p.top_p = {};
  if (p.task != Task::kCdfOrScore || p.top_n() > cuda::tuning::kMostTiledTopN)
    p.top_tokens = {}, p.top_logprobs = {};
  if (p.task != Task::kCdfOrScore) p.noise = {NoiseMode::kLow, 23u + p.vocab.size / 2048 % 2};
  if (p.task == Task::kSample) test_tiles(checks, job);
  p.min_p = {};
  test_tiles(checks, job);
  if (p.task == Task::kCdfOrScore) {
    const Problem whole = p;
    p.key = {}, p.num_kept = {}, p.logprob = {}, p.top_tokens = {}, p.top_logprobs = {};
    if (p.kind == LogprobKind::kFiltered) p.temperature = {};
    const int32_t few = std::min(p.scored_tokens.width, 3);
    p.scored_tokens.width = p.scored_logprobs.width = p.scored_ranks.width = few;
    checks.expect(cuda::is_plain_score(p), "the call is a plain score", p);
    test_tiles(checks, job);
    p = whole;

    // All rows draw from the first one's logits, and then they only score it.
    p.logits.axes = p.bitmask.axes = p.temperature.axes = 0, p.scored_ranks = {};
    test_tiles(checks, job);
    p.key = {}, p.token = {}, p.logprob = {};
    return test_tiles(checks, job);
  }

  // Every other row starts its stream, and the rest have a multiple of 2^32 among their counters.
  std::vector<uint32_t> places;
  for (uint64_t row = 0; row < p.batch.rows; ++row) {
    const uint32_t stretch = row % 2 ? 0 : ((row % p.vocab.size) << 32) / p.vocab.size;
    places.insert(places.end(), {stretch, 0});
  }
  p.noise_place = {job.memory.copy(places), 1, 2};
  test_tiles(checks, job);

  p.temperature = {job.memory.copy(std::vector<float>{0}), 0, 1};
  p.all_greedy = true;
  test_tiles(checks, job);
}

void test_greedy_path(Checks& checks, Job& job) {
  job.problem.top_k = {job.memory.copy(std::vector<int32_t>{1}), 0, 1};
  job.problem.all_greedy = true;
  test_agreement(checks, job, {{}});
}

// With no list of the first tokens, a draw and its log-probability can do without top-p's exact
// cut.
void test_without_exact_cut(Checks& checks, Job& job,
                            const std::vector<cuda::LaunchOverrides>& shapes) {
  const Problem whole = job.problem;
  job.problem.top_tokens = {}, job.problem.top_logprobs = {}, job.problem.top_k = {};
  job.problem.scored_logprobs = {}, job.problem.entropy = {};
  job.problem.kind = LogprobKind::kFiltered;
  test_agreement(checks, job, shapes);
  job.problem = whole;
}

// Rows with no filter are drawn in their first pass.
void test_no_filter(Checks& checks, Job& job, const std::vector<cuda::LaunchOverrides>& shapes) {
  job.problem.top_k = {};
  job.problem.top_p = job.problem.min_p = {};
  test_agreement(checks, job, shapes);
}

// The pruning and the maxima rely on the first and last of these, and the contract on the second.
void test_soft_cap(Checks& checks) {
  for (const float cap : {30.0f, 50.0f, 0.7f}) {
    SoftCapFaults faults;
    must(check_soft_cap(cap, faults));
    checks.expect(faults.decreases == 0, "the soft cap never decreases", {},
                  std::to_string(faults.decreases));
    checks.expect(faults.worst_ulps <= 4, "the soft cap is accurate", {},
                  std::to_string(faults.worst_ulps));
    checks.expect(faults.pruned == 0, "no threshold prunes its own logit", {},
                  std::to_string(faults.pruned));
  }
}

// The GPU's Runner for step_cases.h.
struct GpuRunner {
  using Memory = DeviceMemory;

  cuda::LaunchOverrides shape;

  void solve(const Problem& problem) const {
    Memory memory;
    must(cuda::run_fused(problem, workspaces_for(problem, memory), shape, {}));
    must(cudaDeviceSynchronize());
  }

  void verify(Verification v) const {
    Memory memory;
    const size_t bytes = lay_out_workspace(v, nullptr);
    VerificationWorkspaces workspaces = {workspaces_for(v.target, memory)};
    if (v.draft.logits) workspaces.draft = workspaces_for(v.draft, memory);
    workspaces.own = {memory.allocate(bytes), bytes};
    must(cuda::run_verification(v, workspaces, shape, {}));
    must(cudaDeviceSynchronize());
  }

  static Workspaces workspaces_for(const Problem& problem, Memory& memory) {
    Workspaces workspaces = cuda::wanted_workspaces(problem);
    for_each_workspace(workspaces, [&](const char*, Workspace& workspace) {
      if (workspace.bytes) workspace.data = memory.allocate(workspace.bytes);
    });
    return workspaces;
  }
};

void test_steps(Checks& checks, LogitType type, cuda::LaunchOverrides shape, bool small,
                uint32_t seed) {
  const GpuRunner runner = {shape};
  for (const int32_t vocab :
       small ? std::vector{33, 4099} : std::vector{1, 33, 1000, 4099, 20011, 70001}) {
    // The largest batch has more sequences than run at once.
    const uint32_t rows = small ? kStyles : vocab == 4099 ? 600 : 100;
    for (const Task task : {Task::kSample, Task::kLogprobs, Task::kCdfOrScore}) {
      ++seed;
      test_edits(checks, runner, type, task, rows, vocab, seed % 5 ? 400 << seed % 3 : 0, seed);
      if (task != Task::kSample)
        test_lists_in_any_order(checks, runner, type, task, kStyles, vocab, ++seed);
      test_trees(checks, runner, type, task, rows / 4, vocab, ++seed);
      for (const bool by_block : {false, true}) {
        const Results got =
            run_verification(checks, runner, type, rows / 2, vocab, ++seed, by_block);
        const Results wanted =
            run_verification(checks, CpuRunner{}, type, rows / 2, vocab, seed, by_block);
        // The two kinds of hardware round differently. In a long, flat row that often moves a cdf
        // draw to a neighbouring token. Anything else takes a close call, which is rare.
        int far = 0;
        for (size_t at = 0; at < got[0].size(); ++at) {
          far += std::abs(int32_t(got[0][at] - wanted[0][at])) > vocab / 10000;
        }
        checks.expect(
            got[1] == wanted[1] && far <= 1, "a verification equals the CPU's", {},
            "seed " + std::to_string(seed) + ", " + std::to_string(far) + " tokens moved");
      }
    }
  }
}

void test_two_streams(Checks& checks, int32_t vocab, int repeats) {
  Job first(LogitType::kFloat32, Task::kLogprobs, 20, vocab, 1);
  Job second(LogitType::kBFloat16, Task::kRandomSample, 33, vocab + 2, 2);
  must(first.sort());
  const Results first_alone = first.take_results();
  must(second.sort());
  const Results second_alone = second.take_results();
  for (int fused = 0; fused < 4; ++fused) {
    for (int repeat = 0; repeat < repeats; ++repeat) {
      must(fused & 1 ? first.fuse() : first.sort());
      must(fused & 2 ? second.fuse() : second.sort());
    }
    checks.expect_same(first.take_results(), first_alone, "the first stream", first.problem);
    checks.expect_same(second.take_results(), second_alone, "the second stream", second.problem);
  }
}

// No call's last kernel lets the next one start. These launches are on a stream, not in a graph.
void test_early_readers(Checks& checks, Task task, int32_t vocab, bool has_filters, bool draws) {
  const uint32_t rows = 64;
  Job job(LogitType::kBFloat16, task, rows, vocab, 0);
  Problem& p = job.problem;
  if (!has_filters) p.top_k = {}, p.top_p = p.min_p = p.temperature = {};
  if (task != Task::kCdfOrScore) p.noise = {};
  p.top_tokens = {}, p.top_logprobs = {}, p.scored_ranks = {};
  if (!draws) p.key = {}, p.token = {}, p.logprob = {}, p.num_kept = {};
  void* last = task == Task::kSample ? static_cast<void*>(p.token.data)
               : draws               ? p.logprob.data
                                     : p.entropy.data;
  const Workspaces workspaces = GpuRunner::workspaces_for(p, job.memory);
  auto* copy = static_cast<uint32_t*>(job.memory.allocate(4 * rows));
  bool is_same = true;
  for (int repeat = 0; repeat < 20; ++repeat) {
    // This holds the stream back until both launches are enqueued.
    must(job.sort());
    must(cudaMemsetAsync(last, 0x5a, 4 * rows, job.stream));
    must(job.fuse({}, workspaces));
    must(copy_without_waiting(last, copy, rows, job.stream));
    is_same &= job.memory.take(copy, rows) == job.memory.take(last, rows);
  }
  checks.expect(is_same, "a kernel that starts early finds the results written", p);
}

void test_refusals(Checks& checks) {
  Job job(LogitType::kFloat32, Task::kSample, 3, 100, 0);
  const size_t needed = job.sort_plan.workspace_size();
  const std::string message =
      job.sort_plan.run(job.problem, {job.workspace, 17}, {job.stream}).message;
  checks.expect(
      message.find(" 17 ") != message.npos && message.find(std::to_string(needed)) != message.npos,
      "a small workspace names both sizes", job.problem, message);
  const Status other = cuda::SortPlan(2, 100, LogitType::kFloat32)
                           .run(job.problem, {job.workspace, needed}, {job.stream});
  checks.expect(!other.ok(), "a plan refuses another shape", job.problem);

  job.problem.top_k = {}, job.problem.top_p = {}, job.problem.noise = {};
  Workspaces small = job.tile_workspaces();
  --small.main.bytes;
  checks.expect(!job.fuse({0, 0, 1}, small).ok(), "tiles refuse a small workspace", job.problem);
  checks.expect(!job.fuse({0, 0, 1}, {{job.workspace, needed}}).ok(),
                "tiles refuse a misaligned workspace", job.problem);
}

// The initialize stage goes through a call without launching anything.
void test_loading(Checks& checks) {
  Job job(LogitType::kBFloat16, Task::kSample, 3, 100, 0);
  job.problem.top_k = {}, job.problem.top_p = {}, job.problem.noise = {};
  const Results untouched = job.take_results();
  const cuda::Launcher loader = {job.stream, /*only_load=*/true};
  must(job.sort_plan.run(job.problem, {job.workspace, job.sort_plan.workspace_size()}, loader));
  must(cuda::run_fused(job.problem, {}, {}, loader));
  must(cuda::run_fused(job.problem, {}, {128}, loader));
  must(cuda::run_fused(job.problem, job.tile_workspaces(), {0, 0, 1}, loader));
  checks.expect_same(job.take_results(), untouched, "loading writes nothing", job.problem);
}

}  // namespace
}  // namespace jax_sample::test

int main(int argc, char** argv) {
  using namespace jax_sample;
  using namespace jax_sample::test;
  const bool small = argc > 1 && std::string_view(argv[1]) == "--small";
  std::vector<int32_t> vocabs = {1, 33, 1031};
  std::vector<cuda::LaunchOverrides> shapes = {{}, {128, 1}, {128, 4}};
  if (!small) {
    vocabs.insert(vocabs.end(), {7, 1024, 4099, 50257, 150001});
    shapes.insert(shapes.end(), {{256, 8}, {512, 1}, {512, 2}, {512, 8}});
  }
  Checks checks;
  const auto test = [&](LogitType type, Task task, Model model, uint32_t seed) {
    for (const int32_t vocab : vocabs) {
      fprintf(stderr, ".");
      Job job(type, task, small ? kStyles : vocab > 10000 ? 60 : 400, vocab, ++seed, model);
      test_agreement(checks, job, shapes);
      if (job.problem.logprob.data && vocab > 100) test_without_exact_cut(checks, job, shapes);
      if (task != Task::kRandomSample && vocab > 100) test_no_filter(checks, job, shapes);
      if (vocab < 100 || !small) test_greedy_path(checks, job);
      if (task == Task::kRandomSample) continue;
      for (int variant = 0; variant < (small || vocab > 10000 ? 2 : 3); ++variant) {
        Job tiled(type, task, job.problem.batch.rows, vocab + 2048 * variant, ++seed, model);
        test_tiled_routes(checks, tiled);
      }
    }
  };
  // Making up the logits takes longer than the kernels do, so each kernel has a thread.
  std::vector<std::future<void>> running;
  const auto start = [&](LogitType type, Task task, Model model = {}) {
    running.push_back(std::async(small ? std::launch::deferred : std::launch::async, test, type,
                                 task, model, 100 * running.size()));
  };
  for_each_kernel(start);
  for_each_further_kernel(start);
  for (const LogitType type : {LogitType::kFloat16, LogitType::kBFloat16, LogitType::kFloat32}) {
    for (size_t shape = 0; shape < 3; ++shape) {
      if (small && shape != size_t(type)) continue;
      running.push_back(std::async(small ? std::launch::deferred : std::launch::async, test_steps,
                                   std::ref(checks), type, shapes[shape], small,
                                   100 * running.size()));
    }
  }
  for (auto& thread : running) thread.get();
  test_short_rows(checks, small);
  if (!small) test_soft_cap(checks);
  test_two_streams(checks, small ? 257 : 50257, small ? 1 : 50);
  cudaDeviceProp device;
  must(cudaGetDeviceProperties(&device, 0));
  if (!small && device.major >= 9) {
    for (const int32_t vocab : {4099, 150001}) {
      for (const bool has_filters : {false, true}) {
        for (const Task task : {Task::kSample, Task::kLogprobs, Task::kCdfOrScore})
          test_early_readers(checks, task, vocab, has_filters, true);
        test_early_readers(checks, Task::kCdfOrScore, vocab, has_filters, false);
      }
    }
  }
  test_refusals(checks);
  test_loading(checks);
  return checks.finish();
}
