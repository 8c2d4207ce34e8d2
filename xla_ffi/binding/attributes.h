// The table of a call's attributes, and the Options that follow from them.
#pragma once

#include <string_view>

#include "core/verification.h"

namespace jax_sample {

// One that was left out has the value here.
struct Attributes {
  std::string_view operands, results;  // the buffers' names, in order and separated by spaces
  int64_t noise_axes = 0;              // a bit for each batch axis, counted from the first
  bool high_noise = false, temperature_last = false, all_greedy = false;
  std::string_view kind = "filtered";
  int64_t uniform_bits = 23;
  bool cdf = false;
  float soft_cap = 0;      // 0 is none
  int64_t vocab_size = 0;  // 0 is the logits' whole width

  float draft_soft_cap = 0;  // the same two, for a verification's draft
  int64_t draft_vocab_size = 0;
  bool by_block = false;

  // These are for tests. They change the route, and never the result.
  std::string_view instruction_set;
  int64_t block_threads = 0, cluster_blocks = 0, block_tiles = 0;
};

// Calls read(member) for the member called `name`. An unknown attribute is an error, because it may
// come from a later release and change the result.
template <class Read>
Status read_attribute(Attributes& a, std::string_view name, Read read) {
  const auto take = [&](auto& member) {
    if (read(member)) return Status{};
    return invalid_argument("attribute ", name, " has the wrong type");
  };
  if (name == "operands") return take(a.operands);
  if (name == "results") return take(a.results);
  if (name == "noise_axes") return take(a.noise_axes);
  if (name == "high_noise") return take(a.high_noise);
  if (name == "temperature_last") return take(a.temperature_last);
  if (name == "all_greedy") return take(a.all_greedy);
  if (name == "kind") return take(a.kind);
  if (name == "uniform_bits") return take(a.uniform_bits);
  if (name == "cdf") return take(a.cdf);
  if (name == "soft_cap") return take(a.soft_cap);
  if (name == "vocab_size") return take(a.vocab_size);
  if (name == "draft_soft_cap") return take(a.draft_soft_cap);
  if (name == "draft_vocab_size") return take(a.draft_vocab_size);
  if (name == "by_block") return take(a.by_block);
  if (name == "instruction_set") return take(a.instruction_set);
  if (name == "block_threads") return take(a.block_threads);
  if (name == "cluster_blocks") return take(a.cluster_blocks);
  if (name == "block_tiles") return take(a.block_tiles);
  return invalid_argument("attribute ", name, " is unknown; the program may need a later release");
}

// Fills in the options of a problem that has its buffers, and checks that they all go together.
Status set_options(const Attributes& attributes, Problem& problem);
Status set_options(const Attributes& attributes, Verification& verification);

}  // namespace jax_sample
