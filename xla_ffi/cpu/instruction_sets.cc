#include "cpu/instruction_sets.h"

namespace jax_sample::cpu {

extern const Loops baseline_loops, avx2_loops, avx512_loops;

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = [] {
    std::vector<InstructionSet> found = {{"baseline", &baseline_loops}};
#ifdef __x86_64__
    // Every processor with AVX2 also has F16C, which older compilers cannot ask about.
    if (__builtin_cpu_supports("avx2")) found.push_back({"avx2", &avx2_loops});
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      found.push_back({"avx512", &avx512_loops});
    }
#endif
    return found;
  }();
  return sets;
}

}  // namespace jax_sample::cpu
