// libFuzzer's target: any bytes as one row, its settings and its edits. The CPU sampler must stay
// in bounds, and agree with a sort on all that is exact.
#include <fuzzer/FuzzedDataProvider.h>

#include <cstdlib>

#include "core/rule.h"
#include "cpu_runner.h"

using namespace jax_sample;

#define REQUIRE(condition) ((condition) ? void() : abort())

namespace {

constexpr int32_t kPositions = 4;

// What goes with a row in a speculative step. All of it may be any numbers.
struct Speculation {
  explicit Speculation(FuzzedDataProvider& input, int32_t vocab) : by_block(input.ConsumeBool()) {
    const auto up_to = [&](int32_t most) {
      return input.ConsumeBool() ? input.ConsumeIntegralInRange(-1, most)
                                 : input.ConsumeIntegral<int32_t>();
    };
    for (int32_t& token : tokens) token = up_to(vocab);
    for (int32_t& parent : parents) parent = up_to(kPositions);
    if (input.ConsumeBool()) columns.resize(vocab);
    const uint32_t first = up_to(vocab), step = up_to(2);
    for (uint32_t at = 0; at < columns.size(); ++at) columns[at] = first + step * at;
  }

  bool by_block;
  int32_t tokens[kPositions], parents[kPositions];
  std::vector<int32_t> columns;
};

// The row is the target at every position, and without its settings and edits it is the draft.
void fuzz_verification(const Problem& p, const Speculation& s, const cpu::Loops& loops) {
  constexpr int32_t kLength = kPositions - 1;
  Verification v = {p};
  for_each_result(v.target, [](const char*, auto& result, int32_t) { result = {}; });
  v.target.task = v.draft.task = Task::kCdfOrScore, v.target.kind = LogprobKind::kFiltered;
  v.target.key = {}, v.target.scored_tokens = {};
  v.target.batch = {kPositions, 1, {kPositions}}, v.draft.batch = {kLength, 1, {kLength}};
  v.draft.type = p.type, v.draft.vocab = p.vocab, v.draft.logits = p.logits;
  v.sequences.key = p.key, v.sequences.noise = p.noise, v.by_block = s.by_block;
  if (!s.columns.empty()) v.draft_columns = {s.columns.data(), 0, p.vocab.size};
  int32_t accepted = -2, tokens[kPositions];
  v.draft_tokens = {s.tokens, 0, kLength}, v.num_accepted = {&accepted, 0};
  v.verified_tokens = {tokens, kPositions};
  test::CpuRunner{&loops}.verify(v);
  REQUIRE(accepted == -1 ||
          (accepted <= kLength && uint32_t(tokens[accepted]) < uint32_t(p.vocab.size)));
}

// The row is at every node. Each step of the path goes to a child that has the drawn token.
void fuzz_tree(Problem p, const Speculation& s, const cpu::Loops& loops) {
  for_each_result(p, [](const char*, auto& result, int32_t) { result = {}; });
  int32_t drawn[kPositions], path[kPositions];
  p.batch = {kPositions, 1, {kPositions}}, p.noise_axes = 1, p.noise_rows = kPositions;
  p.parents = {s.parents, 0, kPositions}, p.node_tokens = {s.tokens, 0, kPositions};
  p.scored_tokens = {}, p.token = {drawn, 0}, p.path = {path, 0};
  test::CpuRunner{&loops}.solve(p);
  REQUIRE(path[0] == 0);
  for (int32_t at = 1; at < kPositions && path[at] >= 0; ++at)
    REQUIRE(s.parents[path[at]] == path[at - 1] && s.tokens[path[at]] == drawn[path[at - 1]]);
}

template <class Source>
void fuzz(FuzzedDataProvider& input, Problem p, bool edited) {
  using Logit = typename Source::Stored;
  test::HostMemory memory;
  const auto setting = [&](float most) -> Operand<float> {
    if (input.ConsumeBool()) return {};
    const float value = input.ConsumeBool() ? input.ConsumeFloatingPointInRange(0.0f, most)
                                            : bit_cast<float>(input.ConsumeIntegral<uint32_t>());
    return {memory.copy(std::vector<float>{value}), 0, 1};
  };
  const bool wide = p.type == LogitType::kFloat64;
  const bool is_plain = !p.soft_cap.cap && !edited;
  p.task = wide || (is_plain && input.ConsumeBool()) ? Task::kRandomSample
           : input.ConsumeBool()                     ? Task::kCdfOrScore
                                                     : Task::kLogprobs;
  const int32_t vocab = input.ConsumeIntegralInRange(1, input.ConsumeBool() ? 100 : 6000);
  p.vocab = {vocab, vocab};
  p.temperature = setting(4), p.top_p = setting(1);
  p.top_k = {memory.copy(std::vector<int32_t>{input.ConsumeIntegralInRange(-2, vocab + 2)}), 0, 1};
  int32_t token = -2, kept = -2;
  float logprob;
  p.token = {&token, 0};
  if (p.task == Task::kRandomSample) {
    p.random_val = setting(1);
  } else {
    p.min_p = setting(1);
    p.key = {memory.copy(std::vector<uint32_t>{input.ConsumeIntegral<uint32_t>(), 1}), 0, 2};
    p.noise = {NoiseMode(input.ConsumeBool()), 23u + input.ConsumeBool()};
    p.temperature_last = input.ConsumeBool();
    p.kind = LogprobKind(input.ConsumeIntegralInRange(0, 2));
    const int32_t top_n = input.ConsumeIntegralInRange(0, vocab);
    p.num_kept = {&kept, 0}, p.logprob = {&logprob, 0};
    p.top_tokens = {memory.copy(std::vector<int32_t>(top_n)), top_n};
    p.top_logprobs = {memory.copy(std::vector<float>(top_n)), top_n};
  }
  const int32_t scored = input.ConsumeIntegralInRange(-2, vocab + 2);
  int32_t rank = -2;
  float entropy;
  if (p.task == Task::kCdfOrScore) {
    p.noise.mode = NoiseMode::kCdf, p.vocab.noise_width = 2;
    p.scored_tokens = {&scored, 0, 1}, p.scored_ranks = {&rank, 1}, p.entropy = {&entropy, 0};
  }
  if (input.ConsumeBool()) {
    const int32_t width = input.ConsumeIntegralInRange(0, vocab / 32 + 2);
    p.bitmask = {memory.copy(std::vector<int32_t>(width, input.ConsumeIntegral<int32_t>())), 0,
                 width};
  }
  if (edited && !wide) {
    const auto tokens = [&]() -> Operand<int32_t> {
      std::vector<int32_t> list(input.ConsumeIntegralInRange(0, 20));
      for (int32_t& entry : list) {
        entry = input.ConsumeBool() ? input.ConsumeIntegralInRange(-1, vocab)
                                    : input.ConsumeIntegral<int32_t>();
      }
      return {memory.copy(list), 0, int32_t(list.size())};
    };
    p.output_tokens = tokens(), p.prompt_tokens = tokens(), p.bias_tokens = tokens();
    p.earlier_tokens = tokens();
    std::vector<float> bias(p.bias_tokens.width);
    for (float& value : bias) value = bit_cast<float>(input.ConsumeIntegral<uint32_t>());
    p.bias_values = {memory.copy(bias), 0, p.bias_tokens.width};
    p.repetition = setting(2), p.presence = setting(2), p.frequency = setting(2);
  }
  const Speculation speculation(input, vocab);
  const auto& sets = cpu::instruction_sets();
  const cpu::Loops& loops = *sets[input.ConsumeIntegralInRange<size_t>(0, sets.size() - 1)].loops;

  // The remaining bytes repeat, so that short inputs make long rows with many ties.
  const std::vector<uint8_t> bytes = input.ConsumeRemainingBytes<uint8_t>();
  std::vector<Logit> logits(vocab);
  for (size_t at = 0; at < vocab * sizeof(Logit) && !bytes.empty(); ++at) {
    reinterpret_cast<uint8_t*>(logits.data())[at] = bytes[at % bytes.size()];
  }
  p.logits = {memory.copy(logits), 0, vocab};
  REQUIRE(attach_edit_workspace(p, test::CpuRunner::take(memory, edit_workspace_size(p))).ok());
  cpu::solve(p, loops, {});
  if (p.key) fuzz_verification(p, speculation, loops), fuzz_tree(p, speculation, loops);

  const auto row = p.logits_of<Source>(0);
  const Settings settings = p.settings_of(0);
  std::vector<int32_t> order(vocab);
  bool has_nan = false;
  for (int32_t at = 0; at < vocab; ++at) order[at] = at, has_nan |= std::isnan(row.at(at));
  if (!has_nan)
    std::stable_sort(order.begin(), order.end(),
                     [&](int32_t a, int32_t b) { return row.at(a) > row.at(b); });
  if (has_nan || !is_valid(settings, row.at(order[0]))) return REQUIRE(token == -1);

  const int32_t position = std::find(order.begin(), order.end(), token) - order.begin();
  const int32_t most = is_greedy(settings) ? 1 : settings.top_k > 0 ? settings.top_k : vocab;
  REQUIRE(position < std::min(most, vocab) && row.at(token) > -kInfinity);
  if (p.task == Task::kRandomSample) return;
  REQUIRE(position < kept && kept <= most && logprob <= 0);
  REQUIRE(std::equal(p.top_tokens.data, p.top_tokens.data + p.top_n(), order.begin()));

  if (p.task == Task::kCdfOrScore) {
    const int32_t before = std::find(order.begin(), order.end(), scored) - order.begin();
    REQUIRE(rank == (before < vocab ? before + 1 : 0));
    return REQUIRE(entropy >= 0 && entropy <= log(vocab) + 1e-4);
  }

  // Without the exact cut, the draw must still reach the same token.
  const int32_t reported = token;
  p.task = Task::kSample;
  cpu::solve_row(p, 0, loops);
  REQUIRE(token == reported);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  Problem p;
  p.type = LogitType(input.ConsumeIntegralInRange(0, 3));
  if (p.type != LogitType::kFloat64 && input.ConsumeBool()) {
    p.soft_cap = SoftCap::at(input.ConsumeFloatingPointInRange(0.1f, 100.0f));
  }
  const bool edited = input.ConsumeBool();
  with_edited_source(p, edited, [&](auto source) { fuzz<decltype(source)>(input, p, edited); });
  return 0;
}
