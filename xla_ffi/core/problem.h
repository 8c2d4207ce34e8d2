// One call: its shapes, operands and results, with no trace of XLA.
#pragma once

#include "core/logit.h"
#include "core/noise.h"

namespace jax_sample {

// Bit i stands for batch axis i, counted from the last one, and leaving out axes of size 1.
using AxisSet = uint32_t;

struct Batch {
  static constexpr int kMaxAxes = 31;  // enough, as rows < 2^31

  uint32_t rows = 1;
  AxisSet all_axes = 0;
  uint32_t sizes[kMaxAxes] = {};

  // A row's place in an array that has only the given axes, and is shared along the others.
  JAX_SAMPLE_INLINE uint64_t place(uint32_t row, AxisSet axes) const {
    if (__builtin_expect(axes == 0 || axes == all_axes, true)) return axes ? row : 0;
    uint32_t place = 0, stride = 1;
    for (int axis = 0; axes; ++axis, axes >>= 1) {
      if (axes & 1) {
        place += row % sizes[axis] * stride;
        stride *= sizes[axis];
      }
      row /= sizes[axis];
    }
    return place;
  }
};

template <class T>
struct Operand {
  const T* data = nullptr;  // null if not given
  AxisSet axes = 0;
};

// A row's small operands, as the caller gave them. One that was left out has the value here.
struct Settings {
  float temperature = 1;
  int32_t top_k = 0;
  float top_p = 1, min_p = 0, random_val = 1;
  uint32_t key[2] = {}, noise_place[2] = {};
};

enum class Task {
  kSample,        // a token, by Gumbel-max
  kRandomSample,  // a token, by the caller's uniform number; the one task that takes float64
  kLogprobs,      // any results
};

enum class LogprobKind { kRaw, kTempered, kFiltered };

struct Problem {
  Task task = Task::kSample;
  LogitType type = LogitType::kFloat32;
  int32_t vocab = 0;
  int32_t mask_words = Bitmask::kAbsent;
  int32_t top_n = 0;
  LogprobKind kind = LogprobKind::kFiltered;
  bool high_noise = false;
  bool temperature_last = false;
  bool all_greedy = false;  // a promise that every valid row is greedy

  // Rows that differ along these axes take successive stretches of their key's stream.
  AxisSet noise_axes = 0;
  uint32_t noise_rows = 1;

  Operand<void> logits;
  Operand<uint32_t> bitmask, key;
  Operand<uint32_t> noise_place;  // a sharded row's stretch and their number; overrides the above
  Operand<float> temperature, top_p, min_p, random_val;
  Operand<int32_t> top_k, given_token;

  // Results have every row, and are null if not wanted.
  int32_t *token = nullptr, *num_kept = nullptr, *cut_index = nullptr, *top_tokens = nullptr;
  float *logprob = nullptr, *row_max = nullptr, *cut_logit = nullptr, *top_logprobs = nullptr;

  Batch batch;

  template <class T>
  JAX_SAMPLE_INLINE T read(Operand<T> operand, uint32_t row, T absent) const {
    return operand.data ? operand.data[batch.place(row, operand.axes)] : absent;
  }

  JAX_SAMPLE_INLINE Settings settings_of(uint32_t row) const {
    Settings s;
    s = {read(temperature, row, s.temperature), read(top_k, row, s.top_k),
         read(top_p, row, s.top_p), read(min_p, row, s.min_p), read(random_val, row, s.random_val)};
    for (int word = 0; word < 2; ++word) {
      if (key.data) s.key[word] = key.data[2 * batch.place(row, key.axes) + word];
      if (noise_place.data)
        s.noise_place[word] = noise_place.data[2 * batch.place(row, noise_place.axes) + word];
    }
    return s;
  }

  template <class Logit>
  JAX_SAMPLE_INLINE LogitSource<Logit> logits_of(uint32_t row) const {
    const uint64_t first_word = bitmask.data ? batch.place(row, bitmask.axes) * mask_words : 0;
    return {static_cast<const Logit*>(logits.data) + batch.place(row, logits.axes) * vocab,
            vocab,
            {bitmask.data + first_word, mask_words}};
  }

  JAX_SAMPLE_INLINE Noise noise_of(uint32_t row, const Settings& s) const {
    const uint64_t stretch = noise_place.data ? s.noise_place[0] : batch.place(row, noise_axes);
    const uint64_t stretches = noise_place.data ? s.noise_place[1] : noise_rows;
    return {s.key[0], s.key[1], stretch * uint32_t(vocab), stretches * uint32_t(vocab), high_noise};
  }
};

// Calls `function` with the problem's task as a type, if that task takes `Logit`.
template <class Logit, class Function>
auto with_task(Task task, Function function) {
  if constexpr (!std::is_same_v<Logit, double>) {
    if (task == Task::kSample) return function(std::integral_constant<Task, Task::kSample>{});
    if (task == Task::kLogprobs) return function(std::integral_constant<Task, Task::kLogprobs>{});
  }
  return function(std::integral_constant<Task, Task::kRandomSample>{});
}

}  // namespace jax_sample
