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
    if (axes == all_axes) return row;
    uint32_t place = 0, stride = 1;
#ifdef __CUDACC__
#pragma unroll 1
#endif
    for (int axis = 0; axes >> axis; ++axis) {
      if (axes >> axis & 1) {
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

// A row's settings, as the caller gave them.
struct Settings {
  float temperature;
  int32_t top_k;
  float top_p, min_p, random_val;
};

enum class Task {
  kSample,        // a token, by Gumbel-max
  kRandomSample,  // a token, by the caller's uniform number; the one task that takes float64
  kReport,        // any results, which takes the exact cut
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
    return {read(temperature, row, 1.0f), read(top_k, row, 0), read(top_p, row, 1.0f),
            read(min_p, row, 0.0f), read(random_val, row, 1.0f)};
  }

  template <class Logit>
  JAX_SAMPLE_INLINE Logits<Logit> logits_of(uint32_t row) const {
    const uint64_t first_word = bitmask.data ? batch.place(row, bitmask.axes) * mask_words : 0;
    return {static_cast<const Logit*>(logits.data) + batch.place(row, logits.axes) * vocab,
            vocab,
            {bitmask.data + first_word, mask_words}};
  }

  JAX_SAMPLE_INLINE Noise noise_of(uint32_t row) const {
    if (!key.data) return {};
    const uint32_t* words = key.data + 2 * batch.place(row, key.axes);
    uint64_t stretch = batch.place(row, noise_axes), stretches = noise_rows;
    if (noise_place.data) {
      const uint32_t* place = noise_place.data + 2 * batch.place(row, noise_place.axes);
      stretch = place[0], stretches = place[1];
    }
    return {words[0], words[1], stretch * vocab, stretches * vocab, high_noise};
  }
};

// Calls `function` with the problem's task as a type, if that task takes `Logit`.
template <class Logit, class Function>
auto with_task(Task task, Function function) {
  if constexpr (!std::is_same_v<Logit, double>) {
    if (task == Task::kSample) return function(std::integral_constant<Task, Task::kSample>{});
    if (task == Task::kReport) return function(std::integral_constant<Task, Task::kReport>{});
  }
  return function(std::integral_constant<Task, Task::kRandomSample>{});
}

}  // namespace jax_sample
