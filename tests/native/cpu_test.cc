// The CPU sampler without XLA, for the sanitizers and for other CPUs under emulation. Every
// instruction set and every spread over threads must give the same bits, on any machine.
#include <thread>

#include "cpu/plain_scores.h"
#include "cpu/repeated_rows.h"
#include "cpu/short_rows.h"
#include "cpu_runner.h"
#include "step_cases.h"

using namespace jax_sample;
using namespace jax_sample::test;

// Every float32 of either sign is capped in order, and to within a unit in the last place.
static void test_soft_cap(Checks& checks, uint32_t step) {
  const SoftCap cap = SoftCap::at(30);
  bool rises = true, accurate = true;
  float last = 0;
  for (uint32_t bits = 0; bits <= 0x7f800000; bits += step) {
    const float stored = bit_cast<float>(bits), capped = cap(stored);
    rises &= capped >= last && (stored == kInfinity || cap(-stored) == -capped);
    if (bits % 1021 == 0)
      accurate &= std::abs(capped - 30 * tanh(stored / 30.0)) <= 0x1p-23 * capped + FLT_MIN;
    last = capped;
  }
  checks.expect(rises, "the soft cap never decreases");
  checks.expect(accurate && cap(kInfinity) == 30 && cap(-kInfinity) == -kInfinity,
                "the soft cap is accurate");
}

// The passes spare the cap where they can. A copy in which every logit is capped gives the same.
static void test_spared_caps(Checks& checks, LogitType type, Task task, Model model,
                             uint32_t seed) {
  for (const int32_t vocab : {2049, 9001}) {
    for (const int32_t history : {0, 200}) {
      Case<HostMemory> job(type, task, 60, vocab, ++seed, model);
      Problem& p = job.problem;
      std::vector<float> capped = job.values();
      for (float& logit : capped) logit = p.soft_cap(logit);
      if (history) add_edits(job, history);
      CpuRunner{}.solve(p);
      const Results spared = job.take_results();
      p.type = LogitType::kFloat32, p.soft_cap = {}, p.logits.data = capped.data();
      CpuRunner{}.solve(p);
      checks.expect_same(spared, job.take_results(), "a cap and a capped copy", p);
    }
  }
}

static void test_steps(Checks& checks) {
  uint32_t seed = 0;
  for (const LogitType type : {LogitType::kFloat16, LogitType::kBFloat16, LogitType::kFloat32}) {
    for (const int32_t vocab : {1, 33, 4099, 9001}) {
      for (const Task task : {Task::kSample, Task::kLogprobs, Task::kCdfOrScore}) {
        ++seed;
        test_edits(checks, CpuRunner{}, type, task, 60, vocab, seed % 5 ? 200 : 0, seed);
        if (task != Task::kSample)
          test_lists_in_any_order(checks, CpuRunner{}, type, task, 22, vocab, ++seed);
        const CpuRunner baseline = {cpu::instruction_sets().front().loops};
        ++seed;
        for (const bool by_block : {false, true}) {
          checks.expect_same(run_verification(checks, CpuRunner{}, type, 30, vocab, seed, by_block),
                             run_verification(checks, baseline, type, 30, vocab, seed, by_block),
                             "a verification on two instruction sets", {});
        }
        test_trees(checks, CpuRunner{}, type, task, 11, vocab, ++seed);
      }
    }
  }
}

// A route that takes only some calls gives what the general one gives, row by row.
static void expect_as_row_by_row(Checks& checks, Case<HostMemory>& job, bool accepted,
                                 const char* route) {
  const Problem& p = job.problem;
  checks.expect(accepted, "the route accepts the call", p, route);
  for (uint32_t row = 0; row < p.batch.rows; ++row)
    cpu::solve_row(p, row, *cpu::instruction_sets().front().loops);
  const Results wanted = job.take_results();
  for (const cpu::InstructionSet& set : cpu::instruction_sets()) {
    cpu::solve(p, *set.loops, {7, [](auto task) { task(); }});
    checks.expect_same(job.take_results(), wanted, route, p);
  }
}

static void keep_only_token(Problem& p) {
  const Result<int32_t> token = p.token;
  for_each_result(p, [](const char*, auto& result, int32_t) { result = {}; });
  p.token = token, p.scored_tokens = {};
}

static void test_short_rows(Checks& checks, LogitType type, Task task, Model model, uint32_t seed) {
  if (type == LogitType::kFloat64) return;
  for (const int32_t vocab : {1, 2, 7, 16, 32, 33, 64}) {
    Case<HostMemory> job(type, task, 2000 + vocab, vocab, ++seed, model);
    Problem& p = job.problem;
    const auto expect_route = [&](const char* what) {
      expect_as_row_by_row(checks, job, cpu::short_rows_accept(p), what);
    };
    if (task != Task::kCdfOrScore) p.noise = {NoiseMode::kLow, 23u + vocab % 2};
    if (task == Task::kCdfOrScore) {
      job.add_result(p.cut_logit, 1), job.add_result(p.cut_index, 1);
      if (model.soft_cap && vocab == 7) job.add_result(p.stored_cut, 2);
      if (vocab == 16) p.given_token = job.operand(std::vector<int32_t>(p.batch.rows, 3));
    }
    expect_route("short rows with every filter and result");
    if (task == Task::kRandomSample) continue;

    p.top_k = {}, p.top_p = {}, p.given_token = {};
    p.scored_ranks = {}, p.cut_logit = {}, p.cut_index = {}, p.stored_cut = {};
    if (task != Task::kSample) p.min_p = {};
    if (task == Task::kLogprobs) p.top_tokens = {}, p.top_logprobs = {};
    if (task == Task::kCdfOrScore && vocab == 33) p.key = {}, p.token = {}, p.logprob = {};
    if (task == Task::kCdfOrScore && (vocab == 7 || vocab == 64)) keep_only_token(p);
    expect_route("short rows with no cut to select");
    // Now every row has a multiple of 2^32 among its counters.
    std::vector<uint32_t> places;
    for (uint64_t row = 0; row < p.batch.rows; ++row)
      places.insert(places.end(), {uint32_t((row % vocab << 32) / vocab), 0});
    p.noise_place = job.operand(places);
    expect_route("short rows, far into the noise");
  }
}

static void test_plain_scores(Checks& checks, LogitType type, Model model, uint32_t seed) {
  for (const int32_t vocab : {1, 2, 7, 64, 65, 1000, 2048}) {
    Case<HostMemory> job(type, Task::kCdfOrScore, vocab <= 65 ? 2001 : 171, vocab, ++seed, model);
    Problem& p = job.problem;
    p.key = {}, p.top_k = {}, p.top_p = {}, p.min_p = {};
    p.logprob = {}, p.num_kept = {}, p.top_tokens = {}, p.top_logprobs = {}, p.scored_ranks = {};
    if (p.kind == LogprobKind::kFiltered) p.temperature = {};
    if (vocab % 2 == seed / 10 % 2) p.entropy = {};
    expect_as_row_by_row(checks, job, cpu::plain_scores_accept(p), "plain scores");
  }
}

// A group's logarithm is the scalar one wherever it is decided, which is nearly always. The totals
// are the float32 numbers that a row of one tile can have.
static void test_log_totals(Checks& checks, uint32_t step) {
  const Scale<float> scale(0, 1, weight_unit_for(cpu::kTile));
  for (const cpu::InstructionSet& set : cpu::instruction_sets()) {
    cpu::RowGroup group;
    uint64_t all = 0, undecided = 0, wrong = 0;
    for (uint32_t bits = bit_cast<uint32_t>(1.0f); bit_cast<float>(bits) <= cpu::kTile;) {
      for (Weight& total : group.total) total = bit_cast<float>(bits) * scale.unit, bits += step;
      set.loops->log_totals(group, scale.unit);
      for (int32_t row = 0; row < group.kRows; ++row, ++all) {
        const float found = group.log_total[row];
        std::isnan(found) ? ++undecided : wrong += found != scale.log_of(group.total[row]);
      }
    }
    checks.expect(wrong == 0 && undecided < all / 2000, "a group's logarithms");
  }
}

static void test_repeated_rows(Checks& checks, LogitType type, Model model, uint32_t seed) {
  for (const int32_t vocab : {3, 40, 100, 4099}) {
    for (const uint32_t rows : {2, 44}) {
      Case<HostMemory> job(type, Task::kSample, 9 * rows, vocab, ++seed, model);
      Problem& p = job.problem;
      // The repeats are along the last axis or along the first.
      p.batch = {9 * rows, 3, {seed % 3 ? 9 : rows, seed % 3 ? rows : 9}}, p.noise_axes = 3;
      for_each_operand(p, [&](const char*, auto& operand, int32_t) {
        if (operand.axes) operand.axes = seed % 3 ? 2 : 1;
      });
      expect_as_row_by_row(checks, job, cpu::repeated_rows_accept(p), "repeated rows");
    }
  }
}

// With --exhaustive, the soft cap and the logarithms are checked on every float32, which takes a
// minute.
int main(int argc, char** argv) {
  Checks checks;
  uint32_t seed = 0;
  uint64_t digest = 0;
  const auto test = [&](LogitType type, Task task, Model model = {}) {
    for (const int32_t vocab : {1, 7, 33, 2048, 4099, 20011}) {
      Case<HostMemory> job(type, task, 60, vocab, ++seed, model);
      const auto& sets = cpu::instruction_sets();
      cpu::solve(job.problem, *sets.front().loops, {});
      const Results alone = job.take_results();
      for (const auto& words : alone) {
        for (const uint32_t word : words) digest = digest * 1000003 + word;
      }

      for (const cpu::InstructionSet& set : sets) {
        std::vector<std::thread> threads;
        cpu::solve(job.problem, *set.loops, {4, [&](auto task) { threads.emplace_back(task); }});
        checks.expect_same(job.take_results(), alone, set.name.data(), job.problem);
        for (std::thread& thread : threads) thread.join();
      }

      std::vector<std::function<void()>> late;
      cpu::solve(job.problem, *sets.back().loops, {4, [&](auto task) { late.push_back(task); }});
      checks.expect_same(job.take_results(), alone, "a pool that is too busy to help", job.problem);
      const Results spoiled = job.take_results();
      for (const auto& task : late) task();
      checks.expect_same(job.take_results(), spoiled, "late tasks write nothing", job.problem);
    }
  };
  for_each_kernel(test);
  printf("digest %016llx\n", static_cast<unsigned long long>(digest));
  for_each_further_kernel(test);
  printf("digest with cdf draws, scores and caps %016llx\n",
         static_cast<unsigned long long>(digest));
  const auto test_routes = [&](LogitType type, Task task, Model model = {}) {
    test_short_rows(checks, type, task, model, seed += 10);
    if (task == Task::kCdfOrScore) test_plain_scores(checks, type, model, seed += 10);
    if (model.soft_cap) test_spared_caps(checks, type, task, model, seed += 10);
    if (task == Task::kSample) test_repeated_rows(checks, type, model, seed += 10);
  };
  for_each_kernel(test_routes);
  for_each_further_kernel(test_routes);
  test_steps(checks);
  const uint32_t step = argc > 1 && std::string_view(argv[1]) == "--exhaustive" ? 1 : 257;
  test_soft_cap(checks, step);
  test_log_totals(checks, step);
  return checks.finish();
}
