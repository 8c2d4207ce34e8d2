// One call: its shapes, options, operands and results, with no trace of XLA.
#pragma once

#include "core/edits.h"
#include "core/noise.h"
#include "core/operands.h"
#include "core/weights.h"

namespace jax_sample {

// Code that is compiled for one task holds nothing that only the others need.
enum class Task {
  kSample,        // a token, by Gumbel-max
  kRandomSample,  // a token, by the caller's uniform number; the one task that takes float64
  kLogprobs,      // a token by Gumbel-max, with log-probabilities
  kCdfOrScore,    // any results that need no Gumbel noise, with a cdf draw if there is a key
  kAny,           // no problem has this: code that is compiled for it looks the task up
};

// Whether code that is compiled for `kTask` must be ready for one of these tasks.
template <Task kTask, Task... kTasks>
constexpr bool kServes = kTask == Task::kAny || ((kTask == kTasks) || ...);

JAX_SAMPLE_ANYWHERE bool draws_by_gumbel(Task task) {
  return task == Task::kSample || task == Task::kLogprobs;
}

JAX_SAMPLE_INLINE bool gives_only_token(Task task) {
  return task == Task::kSample || task == Task::kRandomSample;
}

// What to compile for, to serve every call with logits of this type.
template <class Value>
constexpr Task kTaskForAll = Order<Value>::kWide ? Task::kRandomSample : Task::kAny;

enum class LogprobKind { kRaw, kTempered, kFiltered };

// The sizes that follow from the vocabulary. They differ when a row is only part of what is stored.
struct Vocabulary {
  int32_t size = 0;          // the tokens in a row
  uint32_t row_stride = 0;   // from one row of the logits to the next
  uint32_t noise_width = 0;  // from one row of the noise to the next
  float weight_unit = 0;     // see Scale::unit

  Vocabulary() = default;
  Vocabulary(int32_t size, int32_t stored_width)
      : size(size),
        row_stride(stored_width),
        noise_width(stored_width),
        weight_unit(weight_unit_for(size)) {}
};

// What is the same for all rows, and is known without reading the device's memory.
struct Options {
  Task task = Task::kSample;
  LogitType type = LogitType::kFloat32;
  Vocabulary vocab;
  SoftCap soft_cap;
  LogprobKind kind = LogprobKind::kFiltered;
  bool temperature_last = false;
  bool all_greedy = false;  // a promise that every valid row is greedy

  NoiseType noise;
  // Rows that differ along these axes take successive rows of their key's noise, of which there
  // are `noise_rows`. The operand `noise_place` overrides both.
  AxisSet noise_axes = 0;
  uint32_t noise_rows = 1;
};

// The records of core/edits.h. Rows that differ only along other axes than these share one.
struct EditRecords {
  uint32_t* data = nullptr;  // null if the call has no edits
  AxisSet axes = 0;
  uint32_t capacity = 0;  // the most edits that a row can have
  uint32_t biases = 0;    // and the most biased tokens
  uint64_t stride = 0;    // in words
};

// `kFlat` is Batch::place's.
struct Problem : Options, Buffers {
  Batch batch;
  EditRecords edit_records;

  JAX_SAMPLE_INLINE int32_t top_n() const {
    return max(max(top_tokens.width, top_logprobs.width), 0);
  }

  template <bool kFlat = false, class T>
  JAX_SAMPLE_INLINE const T* row_of(const Operand<T>& operand, uint32_t row, uint32_t width) const {
    return operand.data + batch.place<kFlat>(row, operand.axes) * width;
  }

  template <bool kFlat = false>
  JAX_SAMPLE_INLINE Settings settings_of(uint32_t row) const {
    Settings settings;
    for_each_setting(*this, settings, [&](auto, const auto& operand, auto* value, int32_t width) {
      for (int32_t at = 0; at < width; ++at) {
        if (operand) value[at] = row_of<kFlat>(operand, row, width)[at];
      }
    });
    return settings;
  }

  JAX_SAMPLE_INLINE Penalties penalties_of(uint32_t row) const {
    Penalties penalties;
    for_each_penalty(*this, penalties, [&](auto, const auto& operand, float* value, int32_t) {
      if (operand) *value = *row_of(operand, row, 1);
    });
    return penalties;
  }

  template <bool kFlat = false>
  JAX_SAMPLE_INLINE Bitmask bitmask_of(uint32_t row) const {
    // An absent operand has no axes, so this needs no branch to give a null pointer.
    const int32_t* words = row_of<kFlat>(bitmask, row, bitmask.width);
    return {reinterpret_cast<const uint32_t*>(words), bitmask.width};
  }

  JAX_SAMPLE_INLINE uint32_t* edit_record_of(uint32_t row) const {
    return edit_records.data + batch.place(row, edit_records.axes) * edit_records.stride;
  }

  JAX_SAMPLE_INLINE Edits edits_of(uint32_t row) const {
    const uint32_t* record = edit_records.data ? edit_record_of(row) : nullptr;
    return {record, record ? record[0] : 0, EditLayout(vocab.size)};
  }

  template <class Source, bool kFlat = false>
  JAX_SAMPLE_INLINE Source logits_of(uint32_t row) const {
    const auto* first_row = static_cast<const typename Source::Stored*>(logits.data);
    Source source;
    source.mask = bitmask_of<kFlat>(row);
    source.data = first_row + batch.place<kFlat>(row, logits.axes) * vocab.row_stride;
    source.size = vocab.size;
    if constexpr (!Source::kPlain) source.transform = {soft_cap};
    if constexpr (Source::kEdited) source.edits = edits_of(row);
    return source;
  }

  template <bool kFlat = false>
  JAX_SAMPLE_INLINE Noise noise_of(uint32_t row, const Settings& s) const {
    return noise_of<kFlat>(row, s, vocab.noise_width);
  }

  // The same, in an array of noise whose rows have another width.
  template <bool kFlat = false>
  JAX_SAMPLE_INLINE Noise noise_of(uint32_t row, const Settings& s, uint32_t width) const {
    const uint64_t noise_row = noise_place ? s.noise_place[0] : batch.place<kFlat>(row, noise_axes);
    const uint64_t rows = noise_place ? s.noise_place[1] : noise_rows;
    return {s.key[0], s.key[1], noise_row * width, rows * width, noise};
  }
};

// Calls `function` with a value of the type of source that reads the problem's logits. `General` is
// a source that may have a soft cap, and a caller says whether it `needs` that for some other
// reason. Few models have float16 logits, so those always get it, and take no time to compile
// twice.
template <template <class...> class General, class Function>
auto with_source(const Problem& problem, bool needs_general, Function function) {
  return with_logit_type(problem.type, [&](auto logit) {
    using Stored = decltype(logit);
    if constexpr (std::is_same_v<Stored, double>) {
      return function(LogitSource<Stored>{});
    } else if constexpr (std::is_same_v<Stored, Float16>) {
      return function(General<Stored>{});
    } else {
      if (needs_general || problem.soft_cap.cap) return function(General<Stored>{});
      return function(LogitSource<Stored>{});
    }
  });
}

// The same for code that also takes edits. Only if `edited` is the source sure to read them.
template <class Function>
auto with_edited_source(const Problem& problem, bool edited, Function function) {
  return with_source<EditedSource>(problem, edited, function);
}

template <Task kTask>
constexpr std::integral_constant<Task, kTask> kAsType;

// Calls `function` with the task as a type, for code that is small enough to compile for each.
template <class Function>
auto with_task(Task task, Function function) {
  if (task == Task::kSample) return function(kAsType<Task::kSample>);
  if (task == Task::kRandomSample) return function(kAsType<Task::kRandomSample>);
  if (task == Task::kLogprobs) return function(kAsType<Task::kLogprobs>);
  return function(kAsType<Task::kCdfOrScore>);
}

}  // namespace jax_sample
