// Seeded problems for a server's step: edits, long lists in any order, drafts and trees.
// Each is checked through `Runner`, which has a type Memory, solve(problem) and
// verify(verification), and finds its own workspaces.
#pragma once

#include <algorithm>
#include <map>

#include "cases.h"
#include "core/verification.h"

namespace jax_sample::test {

// The share of the words that differ. Floats may differ by the tolerance of a log-probability.
inline double share_that_differs(const std::vector<uint32_t>& a, const std::vector<uint32_t>& b) {
  size_t count = 0;
  for (size_t at = 0; at < a.size(); ++at) {
    const float x = bit_cast<float>(a[at]), y = bit_cast<float>(b[at]);
    // Tokens and counts read as subnormal floats, and must be equal.
    const bool are_floats = std::isnormal(x) || std::isnormal(y);
    count +=
        a[at] != b[at] && !(are_floats && std::abs(x - y) <= 1e-5f * std::max(1.0f, std::abs(x)));
  }
  return double(count) / a.size();
}

// Gives the case a bias and penalties, with repeats, padding, bans, and rows that are invalid or
// have no edits. Returns the edited logits, worked out in the plainest way.
template <class Memory>
std::vector<float> add_edits(Case<Memory>& job, int32_t length) {
  Problem& p = job.problem;
  const int32_t vocab = p.vocab.size, stride = p.vocab.row_stride, biases = length / 4;
  std::mt19937& random = job.random();
  const auto lists = [&](int32_t width) {
    std::vector<int32_t> tokens(p.batch.rows * width);
    for (size_t at = 0; at < tokens.size(); ++at) {
      const bool is_empty = at / width % 7 == 6;
      tokens[at] = is_empty ? -1 : int32_t(random() % (random() % 2 ? 40 : stride + 9)) - 4;
    }
    return tokens;
  };
  const auto picks = [&](size_t count, std::vector<float> choices) {
    std::vector<float> values(count);
    for (float& value : values) value = choices[random() % choices.size()];
    return values;
  };
  const auto output = lists(length), earlier = lists(length % 3), prompt = lists(length / 2),
             biased = lists(biases);
  auto bias = picks(biased.size(), {0, 0.5f, -0.5f, 1, -2, 3, 16, -INFINITY});
  for (size_t at = 0; at < bias.size(); at += 5 * biases + 1) bias[at] = at % 2 ? NAN : INFINITY;
  const auto repetition = picks(p.batch.rows, {1, 1, 2, 2, 2, 2, 0.5f, 0.5f, 0});
  const auto presence = picks(p.batch.rows, {0, 0, 1, -2}),
             frequency = picks(p.batch.rows, {0, 0.25f});
  p.output_tokens = job.operand(output), p.prompt_tokens = job.operand(prompt);
  p.earlier_tokens = job.operand(earlier);
  p.bias_tokens = job.operand(biased), p.bias_values = job.operand(bias);
  p.repetition = job.operand(repetition), p.presence = job.operand(presence);
  p.frequency = job.operand(frequency);

  std::vector<float> edited = job.values();
  for (uint32_t row = 0; row < p.batch.rows; ++row) {
    bool invalid = repetition[row] == 0;
    std::map<int32_t, float> totals, counts;
    for (int32_t at = row * biases; at < int32_t(row + 1) * biases; ++at) {
      invalid |= uint32_t(biased[at]) < uint32_t(stride) && std::isnan(bias[at]);
      float& total = totals[biased[at]];
      total = std::min(total, bias[at]) == -INFINITY ? -INFINITY : total + bias[at];
    }
    for (int32_t at = 0; at < length; ++at) ++counts[output[row * length + at]];
    for (int32_t at = 0; at < length % 3; ++at) ++counts[earlier[row * (length % 3) + at]];
    for (int32_t at = 0; at < length / 2; ++at) counts[prompt[row * (length / 2) + at]] += 0;
    float* logits = &edited[size_t(row) * stride];
    for (const auto [token, total] : totals) {
      if (uint32_t(token) >= uint32_t(vocab)) continue;
      const bool banned = total == -INFINITY || logits[token] == -INFINITY;
      logits[token] = banned ? -INFINITY : logits[token] + total;
    }
    for (const auto [token, count] : counts) {
      if (uint32_t(token) >= uint32_t(vocab)) continue;
      float& logit = logits[token];
      logit = logit > 0 ? logit / repetition[row] : logit * repetition[row];
      if (count) logit -= frequency[row] * count + presence[row];
    }
    if (invalid) std::fill_n(logits, stride, NAN);
  }
  return edited;
}

template <class Runner>
void test_edits(Checks& checks, Runner runner, LogitType type, Task task, uint32_t rows,
                int32_t vocab, int32_t length, uint32_t seed) {
  Case<typename Runner::Memory> job(type, task, rows, vocab, seed, {0, int32_t(seed % 3)});
  Problem copy = job.problem;
  copy.logits = job.logits(add_edits(job, length)), copy.type = LogitType::kFloat32;
  // Where every token is forbidden, only the handlers tell a NaN from an empty row.
  job.problem.log_total = copy.log_total = {};
  runner.solve(copy);
  const Results wanted = job.take_results();
  runner.solve(job.problem);
  const Results got = job.take_results();
  for (size_t result = 0; result < got.size(); ++result) {
    // A GPU adds up the edits' weights apart from the others, which can move a cdf draw by a token.
    const bool is_drawn = task == Task::kCdfOrScore && (result == 0 || result == 2);
    const double share = share_that_differs(got[result], wanted[result]);
    checks.expect(share <= (is_drawn ? 0.02 : 0), "edits equal an edited copy", job.problem,
                  "result " + std::to_string(result) + ", share " + std::to_string(share));
  }
}

template <class Runner>
void test_lists_in_any_order(Checks& checks, Runner runner, LogitType type, Task task,
                             uint32_t rows, int32_t vocab, uint32_t seed) {
  Case<typename Runner::Memory> job(type, task, rows, vocab, seed);
  if (seed % 2) add_edits(job, 100);
  Problem& p = job.problem;
  const int32_t count = seed % 3 ? vocab / 3 + 1 : vocab;
  p.top_logprobs = {};
  job.add_result(p.top_tokens, count);
  runner.solve(p);
  const std::vector<uint32_t> wanted = job.take_results().back();
  job.add_result(p.top_logits, count);
  runner.solve(p);
  const Results results = job.take_results();
  const std::vector<uint32_t>&tokens = results.end()[-2], &logits = results.back();
  std::vector<std::pair<uint32_t, uint32_t>> listed;
  for (size_t at = 0; at < tokens.size(); ++at)
    listed.emplace_back(~Order<float>::bits(bit_cast<float>(logits[at])), tokens[at]);
  for (auto row = listed.begin(); row != listed.end(); row += count) std::sort(row, row + count);
  std::vector<uint32_t> got;
  for (const auto& entry : listed) got.push_back(entry.second);
  checks.expect_same({got}, {wanted}, "a list in any order", p);
}

// Returns the tokens and the numbers accepted, which differ between runners only by rounding.
template <class Runner>
Results run_verification(Checks& checks, Runner runner, LogitType type, uint32_t sequences,
                         int32_t vocab, uint32_t seed, bool by_block) {
  using Memory = typename Runner::Memory;
  enum Drafter {
    kDeterministic,
    kUnrelated,
    kSame
  } const drafter = by_block ? (seed % 4 ? kUnrelated : kSame) : Drafter(seed % 3);
  const int32_t length = drafter == kSame ? 1 : seed % 4 + by_block;
  // A lower cap would flatten the ascending rows into ties, which each runner's tanh ends
  // elsewhere.
  Case<Memory> target(type, Task::kSample, sequences * (length + 1), vocab, seed,
                      {seed % 5 ? 0.0f : 90, 2});
  Case<Memory> draft(LogitType::kFloat32, Task::kSample, sequences * length + 1, vocab / 2 + 1,
                     seed);
  if (seed % 2 && drafter != kSame) add_edits(target, 62), add_edits(draft, 13);

  Verification v = {target.problem};
  v.target.task = Task::kCdfOrScore, v.target.token = {}, v.target.key = {};
  if (seed % 7 < 2) v.target.noise.mode = NoiseMode::kCdf, v.target.vocab.noise_width = 2;
  if (drafter == kSame || seed % 8 < 4) v.target.top_k = {}, v.target.top_p = v.target.min_p = {};
  if (drafter == kSame) {
    // The draft's one row is the target's first, so every residual is empty.
    v.target.temperature = {}, v.target.bitmask = {};
    v.draft = v.target, v.draft.vocab.row_stride *= 2;
  } else if (drafter == kUnrelated) {
    v.draft = draft.problem, v.draft.task = Task::kCdfOrScore;
    v.draft.token = {}, v.draft.key = {}, v.draft.top_k = {};
    v.draft.temperature = v.draft.top_p = v.draft.min_p = {};
  }
  v.by_block = by_block;
  v.draft.batch = {sequences * length, 1, {sequences * length}};
  v.sequences.batch = {sequences, 1, {sequences}};
  v.sequences.key = target.problem.key, v.sequences.noise = v.target.noise;
  v.sequences.noise_axes = 1, v.sequences.noise_rows = sequences;

  // Most drafted tokens are the target's likeliest, so that some are accepted.
  std::vector<int32_t> tokens;
  for (uint32_t at = 0; at < sequences * length; ++at) {
    const float* row = &target.values()[size_t(at + at / length) * v.target.vocab.row_stride];
    const int32_t odd = int32_t(target.random()() % (vocab + 4)) - 1;
    tokens.push_back(at % 4 ? std::max_element(row, row + vocab) - row : at % 8 ? vocab : odd);
  }
  Memory memory;
  v.draft_tokens = {memory.copy(tokens), 1, length};
  if (drafter == kUnrelated && seed / 4 % 2) {
    // Some tokens have no column in the draft, and some have one that is out of range.
    std::vector<int32_t> columns(v.target.logits.width);
    for (size_t at = 0; at < columns.size(); ++at) columns[at] = vocab - 3 - int32_t(at);
    v.draft_columns = {memory.copy(columns), 0, int32_t(columns.size())};
  }
  v.num_accepted = {static_cast<int32_t*>(memory.allocate(4 * sequences)), 0};
  v.verified_tokens = {static_cast<int32_t*>(memory.allocate(4 * sequences * (length + 1))),
                       length + 1};
  runner.verify(v);
  const Results results = {memory.take(v.verified_tokens.data, sequences * (length + 1)),
                           memory.take(v.num_accepted.data, sequences)};

  bool well_formed = true;
  for (uint32_t at = 0; at < results[0].size(); ++at) {
    const int32_t token = results[0][at], stop = results[1][at / (length + 1)];
    const int32_t position = at % (length + 1);
    well_formed &= position < stop    ? token == tokens[at - at / (length + 1)]
                   : position == stop ? token >= 0 && token < vocab
                                      : token == -1;
  }
  checks.expect(well_formed, "a verified draft is a prefix and one more token", v.target);
  return results;
}

// A walk gives what a draw at every node gives along its path, and writes no other node's results.
template <class Runner>
void test_trees(Checks& checks, Runner runner, LogitType type, Task task, uint32_t trees,
                int32_t vocab, uint32_t seed) {
  const uint32_t nodes = seed % 5 ? 6 : 1, rows = trees * nodes;
  Case<typename Runner::Memory> job(type, task, rows, vocab, seed);
  if (seed % 2) add_edits(job, 20);
  Problem& p = job.problem;
  p.batch = {rows, 3, {nodes, trees}}, p.noise_axes = 3;
  for_each_operand(p, [](const char*, auto& operand, int32_t) { operand.axes *= 3; });
  runner.solve(p);
  const Results everywhere = job.take_results();

  // Most nodes have the token that is drawn at their parent, and a few parents are any number.
  std::vector<int32_t> parents(rows), tokens(rows);
  for (uint32_t row = 0; row < rows; ++row) {
    const uint32_t node = row % nodes, parent = node ? job.random()() % node : 0;
    parents[row] = job.random()() % 9 ? parent : job.random()() >> job.random()() % 32;
    tokens[row] = everywhere[0][row - node + parent] + (job.random()() % 4 == 0);
  }
  p.parents = job.operand(parents), p.node_tokens = job.operand(tokens);
  p.parents.axes = p.node_tokens.axes = 2, p.parents.width = p.node_tokens.width = nodes;
  job.add_result(p.path, 1);
  runner.solve(p);

  Results wanted;
  for (const auto& words : everywhere) wanted.emplace_back(words.size(), kSpoiled);
  wanted.emplace_back(rows, -1);
  for (uint32_t root = 0; root < rows; root += nodes) {
    for (uint32_t node = 0, depth = 0; node < nodes;) {
      wanted.back()[root + depth++] = node;
      for (size_t result = 0; result < everywhere.size(); ++result) {
        const size_t width = everywhere[result].size() / rows, first = (root + node) * width;
        std::copy_n(&everywhere[result][first], width, &wanted[result][first]);
      }
      const int32_t parent = node, drawn = everywhere[0][root + node];
      do ++node;
      while (node < nodes &&
             (drawn < 0 || parents[root + node] != parent || tokens[root + node] != drawn));
    }
  }
  checks.expect_same(job.take_results(), wanted, "a walk down a tree", p);
}

}  // namespace jax_sample::test
