#include "binding/attributes.h"

namespace jax_sample {
namespace {

Status set_logits(const Attributes& a, Problem& p) {
  const int32_t width = p.logits.width;
  if (width == kAbsent) return invalid_argument("the call has no logits");
  if (width == 0) return invalid_argument("logits have no tokens");
  if (a.vocab_size < 0 || a.vocab_size > width) {
    return invalid_argument("vocab_size is ", a.vocab_size, ", and the logits have ", width,
                            " tokens");
  }
  p.vocab = {a.vocab_size ? int32_t(a.vocab_size) : width, width};
  if (a.soft_cap == 0)
    return p.stored_cut ? invalid_argument("stored_cut needs a soft_cap") : Status{};
  if (!(SoftCap::kLeast <= a.soft_cap && a.soft_cap <= SoftCap::kMost)) {
    return invalid_argument("soft_cap is ", a.soft_cap, ", not from ", SoftCap::kLeast, " to ",
                            SoftCap::kMost);
  }
  p.soft_cap = SoftCap::at(a.soft_cap);
  return {};
}

Status check_widths(const Problem& p) {
  const bool unequal = p.top_tokens && p.top_logprobs && p.top_tokens.width != p.top_logprobs.width;
  if (unequal || p.top_n() > p.vocab.size) {
    return invalid_argument("top_tokens has ", max(p.top_tokens.width, 0),
                            " entries a row and top_logprobs ", max(p.top_logprobs.width, 0),
                            "; they must be equal and at most ", p.vocab.size);
  }
  if (p.top_logits && p.top_logits.width != p.top_tokens.width) {
    return invalid_argument("top_logits needs top_tokens of its width");
  }
  if (p.bias_tokens.width != p.bias_values.width) {
    return invalid_argument("bias_tokens and bias_values must come together, and be as wide");
  }
  for (const int32_t width : {p.scored_logprobs.width, p.scored_ranks.width}) {
    if (width == kAbsent || width == p.scored_tokens.width) continue;
    return invalid_argument("scored_logprobs and scored_ranks need scored_tokens of their width");
  }
  return {};
}

Status check_tree(const Problem& p) {
  if (!p.parents && !p.node_tokens && !p.path) return {};
  const int32_t nodes = p.parents.width;
  const bool is_last_axis = nodes == 1 || !p.batch.rows || int64_t(p.batch.sizes[0]) == nodes;
  if (nodes > 0 && is_last_axis && p.node_tokens.width == nodes && p.path && p.key) return {};
  return invalid_argument(
      "a tree needs a key, a path, and parents and node_tokens as wide as the batch's last axis");
}

Status set_noise(const Attributes& a, Problem& p) {
  if (a.uniform_bits != 23 && a.uniform_bits != 24) {
    return invalid_argument("uniform_bits is ", a.uniform_bits, ", not 23 or 24");
  }
  p.noise = {a.high_noise ? NoiseMode::kHigh : NoiseMode::kLow, uint32_t(a.uniform_bits)};
  // Greedy rows use no randomness, so their token is the same in every mode.
  if (a.cdf && !(p.all_greedy && !p.entropy && !p.scored_tokens && !p.stored_cut)) {
    p.noise.mode = NoiseMode::kCdf, p.vocab.noise_width = 2;
  }
  return {};
}

Status set_kind(std::string_view kind, Problem& p) {
  if (kind == "raw") {
    p.kind = LogprobKind::kRaw;
  } else if (kind == "tempered") {
    p.kind = LogprobKind::kTempered;
  } else if (kind != "filtered") {
    return invalid_argument("kind is '", kind, "', not raw, tempered or filtered");
  }
  return {};
}

Status set_task(Problem& p) {
  const bool beyond_token = has_results_beyond_token(p);
  if (has_edits(p) && (p.random_val || p.stored_cut)) {
    return invalid_argument("a bias and penalties do not go with random_val or stored_cut");
  }
  if (p.random_val) {
    p.task = Task::kRandomSample;
    if (beyond_token || p.key || p.min_p || p.soft_cap.cap) {
      return invalid_argument(
          "random_val takes no key, no min_p and no soft_cap, and gives only a token");
    }
    return {};
  }
  if (p.type == LogitType::kFloat64) {
    return invalid_argument(
        "float64 logits need random_val; the supported types without it are float16, bfloat16 and "
        "float32");
  }
  if (!p.key && (p.token || (p.logprob && !p.given_token))) {
    return invalid_argument("drawing a token needs a key or random_val");
  }
  if (!p.key || p.noise.mode == NoiseMode::kCdf) {
    p.task = Task::kCdfOrScore;
    return {};
  }
  if (p.entropy || p.scored_tokens || p.stored_cut) {
    return invalid_argument("entropy, scored_tokens and stored_cut do not go with Gumbel noise");
  }
  p.task = beyond_token ? Task::kLogprobs : Task::kSample;
  return {};
}

}  // namespace

Status set_options(const Attributes& attributes, Problem& problem) {
  problem.temperature_last = attributes.temperature_last;
  problem.all_greedy = attributes.all_greedy;
  JAX_SAMPLE_TRY(set_logits(attributes, problem));
  JAX_SAMPLE_TRY(check_widths(problem));
  JAX_SAMPLE_TRY(check_tree(problem));
  JAX_SAMPLE_TRY(set_noise(attributes, problem));
  JAX_SAMPLE_TRY(set_kind(attributes.kind, problem));
  return set_task(problem);
}

Status set_options(const Attributes& attributes, Verification& v) {
  const Problem& target = v.target;
  if (target.key || target.random_val || target.given_token || target.scored_tokens ||
      attributes.kind != "filtered") {
    return invalid_argument("a verification takes only logits, edits, filters and one key");
  }
  JAX_SAMPLE_TRY(set_options(attributes, v.target));
  v.sequences.noise = target.noise;
  if (v.draft_columns && v.draft_columns.width != target.logits.width)
    return invalid_argument("draft_columns must be as wide as the target's logits");
  v.by_block = attributes.by_block;
  if (!v.draft.logits)
    return v.by_block ? invalid_argument("by_block needs draft_logits") : Status{};
  Attributes of_draft;
  of_draft.soft_cap = attributes.draft_soft_cap, of_draft.vocab_size = attributes.draft_vocab_size;
  return set_options(of_draft, v.draft);
}

}  // namespace jax_sample
