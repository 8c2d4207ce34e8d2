// The CPU sampler without XLA, for the sanitizers and for other CPUs under emulation. Every
// instruction set and every spread over threads must give the same bits, on any machine.
#include <thread>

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
        checks.expect_same(run_verification(checks, CpuRunner{}, type, 30, vocab, seed),
                           run_verification(checks, baseline, type, 30, vocab, seed),
                           "a verification on two instruction sets", {});
      }
    }
  }
}

// With --exhaustive, the soft cap is checked on every float32, which takes a minute.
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
  test_steps(checks);
  test_soft_cap(checks, argc > 1 && std::string_view(argv[1]) == "--exhaustive" ? 1 : 257);
  return checks.finish();
}
