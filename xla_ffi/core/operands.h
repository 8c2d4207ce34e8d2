// The table of a call's operands and results. The decoder, the fetch of a row's settings and the
// choice of a route all follow it, and a test compares it with Python's.
#pragma once

#include "core/batch.h"

namespace jax_sample {

// A buffer's width is the size of the axis that follows the batch's.
constexpr int32_t kAbsent = -1;    // the call has no such buffer
constexpr int32_t kNoAxis = 0;     // in the table: a result that has the batch's shape
constexpr int32_t kAnyWidth = -2;  // in the table: the caller chooses

template <class T>
struct Operand {
  const T* data = nullptr;
  AxisSet axes = 0;
  int32_t width = kAbsent;

  JAX_SAMPLE_INLINE explicit operator bool() const { return width >= 0; }
};

// A result has every row of the batch.
template <class T>
struct Result {
  T* data = nullptr;
  int32_t width = kAbsent;

  JAX_SAMPLE_INLINE explicit operator bool() const { return width >= 0; }

  // These do nothing if the result was not asked for.
  JAX_SAMPLE_INLINE void set(uint32_t row, T value) const {
    if (*this) data[row] = value;
  }
  JAX_SAMPLE_INLINE void set(uint32_t row, int32_t position, T value) const {
    if (position < width) data[uint64_t(row) * width + position] = value;
  }
};

// A row's small operands, as the caller gave them. One that was left out has the value here.
struct Settings {
  float temperature = 1;
  int32_t top_k = 0;
  float top_p = 1, min_p = 0, random_val = 1;
  uint32_t key[2] = {};
  // In a sharded batch, the row's number in the noise and the count of rows there.
  uint32_t noise_place[2] = {};
};

// The same for the amounts of a row's penalties, which only core/make_edits.h reads.
struct Penalties {
  float repetition = 1, presence = 0, frequency = 0;
};

struct Buffers {
  Result<int32_t> token;
  Operand<void> logits;
  Operand<int32_t> bitmask;
  Operand<uint32_t> key, noise_place;
  Operand<float> temperature, top_p, min_p, random_val;
  Operand<int32_t> top_k, scored_tokens;
  // Only stored programs have this: the token that `logprob` is about, in place of the drawn one.
  Operand<int32_t> given_token;

  Result<int32_t> num_kept, cut_index, top_tokens, scored_ranks;
  Result<float> logprob, row_max, cut_logit, top_logprobs, log_total, entropy, scored_logprobs,
      stored_cut;
  // The logits of `top_tokens`. A caller that asks for them sorts the lists itself, so the lists
  // may then come in any order.
  Result<float> top_logits;

  Operand<int32_t> bias_tokens, output_tokens, prompt_tokens;
  Operand<float> bias_values, repetition, presence, frequency;
  // More output tokens. These differ along a draft, and then the long list need not.
  Operand<int32_t> earlier_tokens;

  // See core/tree.h. The path is the nodes that a walk reached, in order, and then -1.
  Operand<int32_t> parents, node_tokens;
  Result<int32_t> path;
};

// Calls visit(name, operand, address of its value in `s`, width) for each member of Settings.
template <class AnyBuffers, class Visit>
JAX_SAMPLE_INLINE void for_each_setting(AnyBuffers& b, Settings& s, Visit visit) {
  visit("key", b.key, s.key, 2);
  visit("noise_place", b.noise_place, s.noise_place, 2);
  visit("temperature", b.temperature, &s.temperature, 1);
  visit("top_k", b.top_k, &s.top_k, 1);
  visit("top_p", b.top_p, &s.top_p, 1);
  visit("min_p", b.min_p, &s.min_p, 1);
  visit("random_val", b.random_val, &s.random_val, 1);
}

// The same for each member of Penalties.
template <class AnyBuffers, class Visit>
JAX_SAMPLE_INLINE void for_each_penalty(AnyBuffers& b, Penalties& p, Visit visit) {
  visit("repetition", b.repetition, &p.repetition, 1);
  visit("presence", b.presence, &p.presence, 1);
  visit("frequency", b.frequency, &p.frequency, 1);
}

// Calls visit(name, operand, width) for each operand that makes edits.
template <class AnyBuffers, class Visit>
void for_each_edit_operand(AnyBuffers& b, Visit visit) {
  visit("bias_tokens", b.bias_tokens, kAnyWidth);
  visit("bias_values", b.bias_values, kAnyWidth);
  visit("output_tokens", b.output_tokens, kAnyWidth);
  visit("earlier_tokens", b.earlier_tokens, kAnyWidth);
  visit("prompt_tokens", b.prompt_tokens, kAnyWidth);
  visit("repetition", b.repetition, 1);
  visit("presence", b.presence, 1);
  visit("frequency", b.frequency, 1);
}

// The same for all operands.
template <class AnyBuffers, class Visit>
void for_each_operand(AnyBuffers& b, Visit visit) {
  visit("logits", b.logits, kAnyWidth);
  visit("bitmask", b.bitmask, kAnyWidth);
  visit("given_token", b.given_token, 1);
  visit("scored_tokens", b.scored_tokens, kAnyWidth);
  visit("parents", b.parents, kAnyWidth);
  visit("node_tokens", b.node_tokens, kAnyWidth);
  for_each_edit_operand(b, visit);
  Settings unused;
  for_each_setting(b, unused, [&](const char* name, auto& operand, auto*, int32_t width) {
    visit(name, operand, width);
  });
}

// Calls visit(name, result, width) for each result.
template <class AnyBuffers, class Visit>
void for_each_result(AnyBuffers& b, Visit visit) {
  visit("token", b.token, kNoAxis);
  visit("logprob", b.logprob, kNoAxis);
  visit("num_kept", b.num_kept, kNoAxis);
  visit("row_max", b.row_max, kNoAxis);
  visit("cut_logit", b.cut_logit, kNoAxis);
  visit("cut_index", b.cut_index, kNoAxis);
  visit("top_tokens", b.top_tokens, kAnyWidth);
  visit("top_logprobs", b.top_logprobs, kAnyWidth);
  visit("log_total", b.log_total, kNoAxis);
  visit("entropy", b.entropy, kNoAxis);
  visit("scored_logprobs", b.scored_logprobs, kAnyWidth);
  visit("scored_ranks", b.scored_ranks, kAnyWidth);
  visit("stored_cut", b.stored_cut, 2);
  visit("top_logits", b.top_logits, kAnyWidth);
  visit("path", b.path, kNoAxis);
}

inline bool has_edits(const Buffers& b) {
  bool any = false;
  for_each_edit_operand(
      b, [&](const char*, const auto& operand, int32_t) { any |= operand.width != kAbsent; });
  return any;
}

// A tree's path does not count, since it follows from the tokens.
inline bool has_results_beyond_token(const Buffers& b) {
  int count = 0;
  for_each_result(
      b, [&](const char*, const auto& result, int32_t) { count += result.width != kAbsent; });
  return count > (b.token.width != kAbsent) + (b.path.width != kAbsent);
}

// Whether the call has no buffer but those listed, which must be members of `b`. Code that takes
// only some calls asks this, so that it turns down a new buffer instead of ignoring it.
template <class... Members>
bool has_only(const Buffers& b, const Members&... listed) {
  bool only = true;
  const auto check = [&](const char*, const auto& buffer, int32_t) {
    const void* address = &buffer;
    only &= buffer.width == kAbsent || ((address == &listed) || ...);
  };
  for_each_operand(b, check);
  for_each_result(b, check);
  return only;
}

}  // namespace jax_sample
