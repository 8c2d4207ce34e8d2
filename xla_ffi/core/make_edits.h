// From a row's bias and history to its record of edits; see core/edits.h.
//
// `Group` is the threads that share the row. It has lane(), lanes(), sync(), count(flag),
// running_sum(value), and the atomic add, or_with and max_with. Only integers are added up, so the
// record is the same in whatever order the threads run.
#pragma once

#include "core/any_logits.h"

namespace jax_sample {

// Memory that is faster than the workspace, and belongs to the group. It starts on a 16-byte
// boundary.
struct FastMemory {
  uint32_t* data = nullptr;
  uint32_t words = 0;
};

template <class Group>
class EditMaker {
 public:
  // Makes record number `place` of the problem's workspace. The steps scatter over the record, so
  // they work in `fast` on the parts that fit there.
  static JAX_SAMPLE_INLINE void run(const Problem& problem, uint32_t place, Group& group,
                                    FastMemory fast = {}) {
    const uint32_t row = problem.batch.first_row_at(place, problem.edit_records.axes);
    EditMaker(problem, row, group, fast).make();
  }

 private:
  enum class List { kBias, kOutput, kPrompt };

  struct Tokens {
    const int32_t* data;
    uint32_t count;
  };

  // What is known of a token before its edit is made.
  struct alignas(8) Tally {
    static constexpr uint32_t kBiased = 1u << 31;

    uint32_t token_or_sums;  // with kBiased, the number of its BiasSums, which have the token
    uint32_t uses;           // twice its count in the output, plus 1 if it is in the prompt
  };

  struct alignas(16) FourWords {
    uint32_t words[4];
  };

  JAX_SAMPLE_INLINE EditMaker(const Problem& p, uint32_t row, Group& group, FastMemory fast)
      : p_(p),
        row_(row),
        group_(group),
        penalties_(p.penalties_of(row)),
        biased_(list_of(p.bias_tokens, true)),
        output_(list_of(p.output_tokens, penalises_output())),
        earlier_(list_of(p.earlier_tokens, penalises_output())),
        prompt_(list_of(p.prompt_tokens, penalties_.repetition != 1)),
        biases_(p.bias_values ? p.row_of(p.bias_values, row, p.bias_values.width) : nullptr),
        unedited_(p, row),
        fast_(fast),
        record_(p.edit_record_of(row)),
        working_(EditLayout(p.vocab.size).list() <= fast.words ? fast.data : record_),
        edits_{working_, 0, EditLayout(p.vocab.size)} {}

  JAX_SAMPLE_INLINE bool penalises_output() const {
    return penalties_.repetition != 1 || penalties_.presence != 0 || penalties_.frequency != 0;
  }

  // A history that no penalty looks at counts as empty.
  JAX_SAMPLE_INLINE Tokens list_of(const Operand<int32_t>& operand, bool is_used) const {
    if (!operand || !is_used) return {};
    return {p_.row_of(operand, row_, operand.width), uint32_t(operand.width)};
  }

  JAX_SAMPLE_INLINE void make() {
    bool invalid = !are_valid(penalties_), any = false;
    for_each_entry(p_.vocab.row_stride, [&](List source, int32_t, uint32_t at) {
      any = true, invalid |= source == List::kBias && biases_[at] != biases_[at];
    });
    // Looking at the lists is all that a row without edits pays.
    if (group_.count(any || invalid)) {
      for (uint32_t at = group_.lane(); at < edits_.layout.words; at += group_.lanes())
        bits()[at] = 0;
      group_.count(invalid) ? make_invalid() : make_list();
      if (working_ != record_) copy_bits_and_ranks();
    }
    if (group_.lane() == 0) record_[0] = edits_.count;
  }

  JAX_SAMPLE_INLINE void copy_bits_and_ranks() {
    const auto* from = reinterpret_cast<const FourWords*>(bits());
    auto* to = reinterpret_cast<FourWords*>(record_ + EditLayout::kBits);
    JAX_SAMPLE_NO_UNROLL
    for (uint32_t at = group_.lane(); at < edits_.layout.words / 2; at += group_.lanes())
      to[at] = from[at];
  }

  // One NaN makes the row invalid, and an edit counts whatever the bitmask says.
  JAX_SAMPLE_INLINE void make_invalid() {
    edits_.count = 1;
    if (group_.lane() == 0) bits()[0] = 1, ranks()[0] = 0, list_in(record_)[0] = {0, kNaN};
    group_.sync();
  }

  JAX_SAMPLE_INLINE void make_list() {
    for_each_entry(p_.vocab.size, [&](List, int32_t token, uint32_t) {
      if (unedited_.mask.allows(token)) group_.or_with(bits() + token / 32, 1u << token % 32);
    });
    group_.sync();
    number_the_tokens();
    const uint32_t biases = p_.edit_records.biases;
    uint32_t* const place =
        edits_.layout.size(edits_.count, biases) <= fast_.words ? fast_.data : record_;
    auto* const tallies = reinterpret_cast<Tally*>(list_in(place));
    auto* const sums = reinterpret_cast<BiasSums*>(place + edits_.layout.sums(edits_.count));
    JAX_SAMPLE_NO_UNROLL
    for (uint32_t at = group_.lane(); at < max(edits_.count, biases); at += group_.lanes()) {
      if (at < edits_.count) tallies[at] = {};
      if (at < biases) sums[at] = {};
    }
    group_.sync();

    for_each_entry(p_.vocab.size, [&](List source, int32_t token, uint32_t at) {
      if (!edits_.has(token)) return;
      const uint32_t position = edits_.position(token);
      Tally& own = tallies[position];
      // A biased token has the sums of its last entry, unless there are more entries than tokens.
      const uint32_t number = biased_.count <= biases ? at : position;
      group_.max_with(&own.token_or_sums, source == List::kBias ? Tally::kBiased | number : token);
      if (source == List::kOutput) group_.add(&own.uses, 2u);
      if (source == List::kPrompt) group_.or_with(&own.uses, 1u);
    });
    group_.sync();
    const auto for_each_biased = [&](auto visit) {
      for_each_bias(p_.vocab.size, [&](int32_t token, uint32_t at) {
        if (!edits_.has(token)) return;
        visit(sums[tallies[edits_.position(token)].token_or_sums ^ Tally::kBiased], token,
              biases_[at]);
      });
      group_.sync();
    };
    for_each_biased([&](BiasSums& own, int32_t token, float bias) {
      own.token = token;
      group_.max_with(&own.largest, bias_magnitude(bias));
    });
    for_each_biased([&](BiasSums& own, int32_t, float bias) {
      if (fabsf(bias) < kInfinity)
        group_.add(&own.total, uint64_t(int64_t(bias * bias_scale(own.largest, 1))));
    });

    JAX_SAMPLE_NO_UNROLL
    for (uint32_t at = group_.lane(); at < edits_.count; at += group_.lanes()) {
      const Tally tally = tallies[at];
      const BiasSums own = tally.token_or_sums & Tally::kBiased
                               ? sums[tally.token_or_sums ^ Tally::kBiased]
                               : BiasSums{0, 0, int32_t(tally.token_or_sums)};
      const Edit edit = {own.token, penalised(biased(unedited_.at(own.token), own), tally.uses)};
      // The edit may take the place of its tally, so it is written as one.
      reinterpret_cast<Tally*>(list_in(record_))[at] = bit_cast<Tally>(edit);
    }
  }

  // Sets the ranks and the count. Each thread has a stretch of the words.
  JAX_SAMPLE_INLINE void number_the_tokens() {
    const uint32_t words = edits_.layout.words, each = (words - 1) / group_.lanes() + 1;
    const uint32_t first = min(group_.lane() * each, words), end = min(first + each, words);
    uint32_t own = 0;
    for (uint32_t at = first; at < end; ++at) own += count_bits(bits()[at]);
    const auto running = group_.running_sum(own);
    edits_.count = running.total;
    for (uint32_t at = first, rank = running.through_mine - own; rank < running.through_mine;
         ++at) {
      if (const uint32_t word = bits()[at]) ranks()[at] = rank, rank += count_bits(word);
    }
  }

  // Calls visit(token, position) for this thread's biases that have a token under `vocab` and are
  // not 0.
  template <class Visit>
  JAX_SAMPLE_INLINE void for_each_bias(uint32_t vocab, Visit visit) const {
    for_each_token(biased_, vocab, [&](int32_t token, uint32_t at) {
      if (biases_[at] != 0) visit(token, at);
    });
  }

  // Calls visit(list, token, position) for those, and for the history.
  template <class Visit>
  JAX_SAMPLE_INLINE void for_each_entry(uint32_t vocab, Visit visit) const {
    const auto of = [&](List list) {
      return [&, list](int32_t token, uint32_t at) { visit(list, token, at); };
    };
    for_each_bias(vocab, of(List::kBias));
    for_each_token(output_, vocab, of(List::kOutput));
    for_each_token(earlier_, vocab, of(List::kOutput));
    for_each_token(prompt_, vocab, of(List::kPrompt));
  }

  template <class Visit>
  JAX_SAMPLE_INLINE void for_each_token(Tokens tokens, uint32_t vocab, Visit visit) const {
    JAX_SAMPLE_NO_UNROLL
    for (uint32_t at = group_.lane(); at < tokens.count; at += group_.lanes()) {
      if (uint32_t(tokens.data[at]) < vocab) visit(tokens.data[at], at);
    }
  }

  static JAX_SAMPLE_INLINE bool are_valid(const Penalties& p) {
    return p.repetition >= FLT_MIN && p.repetition < kInfinity && fabsf(p.presence) < kInfinity &&
           fabsf(p.frequency) < kInfinity;
  }

  // The bits of a bias's absolute value, which order as that does. -inf keeps its sign, and so
  // outranks even +inf.
  static JAX_SAMPLE_INLINE uint32_t bias_magnitude(float bias) {
    return bit_cast<uint32_t>(bias == -kInfinity ? bias : fabsf(bias));
  }

  // The power of two that takes a token's biases to fixed point, or back if `direction` is -1. It
  // leaves room for the whole list to be that one token, and gives the largest bias all the other
  // bits. Those are at least 30, so a bias that is not repeated comes back exactly.
  JAX_SAMPLE_INLINE double bias_scale(uint32_t largest, int direction) const {
    const int exponent =
        61 - bit_width(uint64_t(p_.bias_tokens.width)) - (int(largest >> 23) - 127);
    return bit_cast<double>(uint64_t(1023 + direction * exponent) << 52);
  }

  JAX_SAMPLE_INLINE float biased(float logit, const BiasSums& own) const {
    if (!own.largest) return logit;
    float bias = bit_cast<float>(own.largest);
    if (fabsf(bias) < kInfinity) bias = float(int64_t(own.total) * bias_scale(own.largest, -1));
    return bias == -kInfinity || logit == -kInfinity ? -kInfinity : logit + bias;
  }

  JAX_SAMPLE_INLINE float penalised(float logit, uint32_t uses) const {
    if (!uses || logit == -kInfinity) return logit;
    const Penalties& p = penalties_;
    const float discouraged = logit > 0 ? logit / p.repetition : logit * p.repetition;
    return uses < 2 ? discouraged : discouraged - (p.frequency * float(uses / 2) + p.presence);
  }

  JAX_SAMPLE_INLINE uint32_t* bits() const { return working_ + EditLayout::kBits; }
  JAX_SAMPLE_INLINE uint32_t* ranks() const { return working_ + edits_.layout.ranks(); }
  JAX_SAMPLE_INLINE Edit* list_in(uint32_t* record) const {
    return reinterpret_cast<Edit*>(record + edits_.layout.list());
  }

  const Problem& p_;
  const uint32_t row_;
  Group& group_;
  const Penalties penalties_;
  const Tokens biased_, output_, earlier_, prompt_;
  const float* const biases_;
  const AnyLogits<float> unedited_;
  const FastMemory fast_;
  uint32_t* const record_;
  uint32_t* const working_;  // the record in which the bits and the ranks are made
  Edits edits_;
};

}  // namespace jax_sample
