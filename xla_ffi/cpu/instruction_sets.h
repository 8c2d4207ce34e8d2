#pragma once

#include <string_view>
#include <vector>

#include "cpu/loops.h"

namespace jax_sample::cpu {

struct InstructionSet {
  std::string_view name;
  const Loops* loops;
};

// Those that this processor has, the fastest last.
const std::vector<InstructionSet>& instruction_sets();

}  // namespace jax_sample::cpu
