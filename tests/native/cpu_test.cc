// The CPU sampler without XLA, for the sanitizers and for other CPUs under emulation. Every
// instruction set and every spread over threads must give the same bits, on any machine.
#include <thread>

#include "cases.h"
#include "cpu/instruction_sets.h"
#include "cpu/sampler.h"
#include "host_memory.h"

using namespace jax_sample;
using namespace jax_sample::test;

int main() {
  Checks checks;
  uint32_t seed = 0;
  uint64_t digest = 0;
  for_each_kernel([&](LogitType type, Task task) {
    for (const int32_t vocab : {1, 7, 33, 2048, 4099, 20011}) {
      Case<HostMemory> job(type, task, 60, vocab, ++seed);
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
  });
  printf("digest %016llx\n", static_cast<unsigned long long>(digest));
  return checks.finish();
}
