// Seeded problems for the native tests: hard rows, mixed settings, and buffers of the exact size.
#pragma once

#include <atomic>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include "core/problem.h"

namespace jax_sample::test {

// Truncates, which is as good as rounding for making up logits.
template <class Logit>
Logit narrow(double value) {
  const uint32_t bits = bit_cast<uint32_t>(float(value));
  if constexpr (std::is_same_v<Logit, BFloat16>) {
    return {uint16_t(bits >> 16)};
  } else if constexpr (std::is_same_v<Logit, Float16>) {
    const int exponent = int(bits >> 23 & 0xff) - 112;
    const uint32_t finite = exponent <= 0 ? 0 : exponent << 10 | (bits >> 13 & 0x3ff);
    const uint32_t magnitude = value != value ? 0x7e00 : exponent >= 31 ? 0x7c00 : finite;
    return {uint16_t((bits >> 16 & 0x8000) | magnitude)};
  } else {
    return value;
  }
}

constexpr int kStyles = 11;

// `u` is the token's uniform number in the draw.
inline double make_logit(int style, int token, float u, std::mt19937& random) {
  const double normal = std::normal_distribution<>()(random);
  switch (style) {
    case 0:
      return 3 * normal;
    case 1:
      return std::round(normal) - 100;  // ties by the thousand
    case 2:
      return 1.5;
    case 3:
      return token * 1e-3;
    case 4:
      return random() % 200 ? -INFINITY : normal;
    case 5:
      return random() % 2 ? -1e9 : 0.01 * normal;
    case 6:
      return random() % 500 ? normal : INFINITY;
    case 7:
      return token == 0 ? NAN : normal;
    case 8:
      return -INFINITY;
    case 9:
      return log(-log(u + 1e-30));  // scores that all but tie
    default:
      return normal + (random() % 1000 ? 0 : 12);
  }
}

// What a problem does to its stored logits.
struct Model {
  float soft_cap = 0;
  int32_t padding = 0;  // tokens at the end of each stored row that are not part of it
};

// What a result holds before a run. One that a test does not ask for must still hold it afterwards.
constexpr uint32_t kSpoiled = 0x5a5a5a5a;

// Everything that a problem writes, as words, so that NaNs compare.
using Results = std::vector<std::vector<uint32_t>>;

// `Memory` has copy(vector) and allocate(bytes), which return a pointer, and take(pointer, words).
template <class Memory>
class Case {
 public:
  Case(LogitType type, Task task, uint32_t rows, int32_t vocab, uint32_t seed, Model model = {})
      : random_(seed) {
    Problem& p = problem;
    p.type = type, p.task = task, p.vocab = {vocab, vocab + model.padding};
    if (model.soft_cap) p.soft_cap = SoftCap::at(model.soft_cap);
    p.batch = {rows, 1, {rows}};
    p.noise_axes = 1, p.noise_rows = rows;
    with_logit_type(type, [&](auto logit) {
      const int32_t width = p.vocab.row_stride;
      std::vector<decltype(logit)> logits(size_t(rows) * width);
      for (size_t at = 0; at < logits.size(); ++at) {
        const float u = Noise{seed, 7, 0, 0, {}}.uniform(at);
        const double value = make_logit((at / width + seed) % kStyles, at % width, u, random_);
        logits[at] = narrow<decltype(logit)>(int32_t(at % width) < vocab ? value : NAN);
        values_.push_back(widen(logits[at]));
      }
      p.logits = {memory_.copy(logits), 1, width};
    });
    p.temperature =
        per_row<float>({1, 1, 1, 0.7f, 0.7f, 3, 1e-30f, INFINITY, 0, 1, 1, 1, 1, 1, -1});
    p.top_k = per_row<int32_t>({0, 0, 0, 0, 1, 2, 50, 50, 700, 3000, vocab - 1});
    p.top_p = per_row<float>({1, 1, 0.95f, 0.9f, 0.5f, 0.999f, 0.01f});
    if (task == Task::kRandomSample) {
      p.random_val = per_row<float>({0, 0.1f, 0.5f, 0.77f, 0.99f, 1});
    } else {
      p.min_p = per_row<float>({0, 0, 0, 0, 0.05f, 1e-6f, 1});
      p.key = {memory_.copy(std::vector<uint32_t>{seed, 7}), 0, 2};
      p.noise.mode = random_() % 3 == 0 ? NoiseMode::kHigh : NoiseMode::kLow;
      p.temperature_last = random_() % 4 == 0;
    }
    if (random_() % 3 == 0) {
      const int32_t width = vocab / 32 + random_() % 2;
      std::vector<int32_t> words(size_t(rows) * width);
      for (int32_t& word : words) word = random_();
      p.bitmask = {memory_.copy(words), 1, width};
    }
    add_result(p.token, 1);
    if (task == Task::kSample || task == Task::kRandomSample) return;
    p.kind = LogprobKind(random_() % 3);
    const int32_t top_n = std::min(vocab, random_() % 4 ? 5 : 2500);
    add_result(p.num_kept, 1);
    for (Result<float>* result : {&p.logprob, &p.row_max}) add_result(*result, 1);
    add_result(p.top_tokens, top_n);
    add_result(p.top_logprobs, top_n);
    if (task == Task::kLogprobs) return;

    p.noise.mode = NoiseMode::kCdf, p.vocab.noise_width = 2;
    std::vector<int32_t> tokens(rows * (random_() % 4 ? 3 : 35));
    for (int32_t& token : tokens) token = random_() % (vocab + 2) - 1;
    p.scored_tokens = {memory_.copy(tokens), 1, int32_t(tokens.size() / rows)};
    for (Result<float>* result : {&p.log_total, &p.entropy}) add_result(*result, 1);
    add_result(p.scored_logprobs, p.scored_tokens.width);
    add_result(p.scored_ranks, p.scored_tokens.width);
  }

  // Also spoils them, so that the next run must write every one again.
  Results take_results() {
    Results results;
    for (const auto& [pointer, words] : results_) results.push_back(memory_.take(pointer, words));
    return results;
  }

  // An operand with as many of the values for each row.
  template <class T>
  Operand<T> operand(const std::vector<T>& values) {
    return {memory_.copy(values), 1, int32_t(values.size() / problem.batch.rows)};
  }

  Operand<void> logits(const std::vector<float>& values) {
    return {memory_.copy(values), 1, problem.logits.width};
  }

  template <class T>
  void add_result(Result<T>& result, int32_t width) {
    const size_t words = size_t(width) * problem.batch.rows;
    result = {reinterpret_cast<T*>(memory_.copy(std::vector<uint32_t>(words, kSpoiled))), width};
    results_.emplace_back(result.data, words);
  }

  // The stored logits.
  const std::vector<float>& values() const { return values_; }
  std::mt19937& random() { return random_; }

  Problem problem;

 private:
  template <class T>
  Operand<T> per_row(std::vector<T> choices) {
    std::vector<T> values(problem.batch.rows);
    for (T& value : values) value = choices[random_() % choices.size()];
    return operand(values);
  }

  std::vector<float> values_;
  std::mt19937 random_;
  Memory memory_;
  std::vector<std::pair<void*, size_t>> results_;
};

// Calls visit(type, task) for each pair that exists.
template <class Visit>
void for_each_kernel(Visit visit) {
  for (LogitType type : {LogitType::kFloat16, LogitType::kBFloat16, LogitType::kFloat32}) {
    for (Task task : {Task::kSample, Task::kRandomSample, Task::kLogprobs}) visit(type, task);
  }
  visit(LogitType::kFloat64, Task::kRandomSample);
}

// Calls visit(type, task, model) for cdf draws and scores, and for each task on capped logits.
template <class Visit>
void for_each_further_kernel(Visit visit) {
  for (LogitType type : {LogitType::kFloat16, LogitType::kBFloat16, LogitType::kFloat32}) {
    visit(type, Task::kCdfOrScore, Model{});
    visit(type, Task::kCdfOrScore, Model{30, 3});
    visit(type, Task::kSample, Model{2, 0});
    visit(type, Task::kLogprobs, Model{8, 77});
  }
}

class Checks {
 public:
  void expect(bool holds, const char* what, const Problem& p = {}, const std::string& detail = "") {
    ++(holds ? passed_ : failed_);
    if (holds) return;
    printf("FAILED: %s (type %d, task %d, V = %d) %s\n", what, int(p.type), int(p.task),
           p.vocab.size, detail.c_str());
    fflush(stdout);
  }

  void expect_same(const Results& got, const Results& wanted, const char* what, const Problem& p) {
    for (size_t result = 0; result < got.size(); ++result) {
      for (size_t at = 0; at < got[result].size(); ++at) {
        if (got[result][at] == wanted[result][at]) continue;
        return expect(false, what, p,
                      "result " + std::to_string(result) + "[" + std::to_string(at) + "] is " +
                          std::to_string(got[result][at]) + ", not " +
                          std::to_string(wanted[result][at]));
      }
    }
    expect(true, what, p);
  }

  int finish() const {
    printf("%d passed, %d failed\n", passed_.load(), failed_.load());
    return failed_ != 0;
  }

 private:
  std::atomic<int> passed_{0}, failed_{0};
};

}  // namespace jax_sample::test
