#include "binding/attributes.h"

namespace jax_sample {
namespace {

Status set_vocabulary(const Attributes&, Problem& p) {
  if (p.logits.width == 0) return invalid_argument("logits have no tokens");
  p.vocab = {p.logits.width, p.logits.width};
  if (p.top_logprobs.width != p.top_tokens.width || p.top_n() > p.vocab.size) {
    return invalid_argument("top_tokens has ", p.top_n(), " entries a row and top_logprobs ",
                            max(p.top_logprobs.width, 0), "; they must be equal and at most ",
                            p.vocab.size);
  }
  return {};
}

Status set_noise(const Attributes& a, Problem& p) {
  if (a.uniform_bits != 23 && a.uniform_bits != 24) {
    return invalid_argument("uniform_bits is ", a.uniform_bits, ", not 23 or 24");
  }
  p.noise = {a.high_noise ? NoiseMode::kHigh : NoiseMode::kLow, uint32_t(a.uniform_bits)};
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
  bool beyond_token = false;
  for_each_result(p, [&](const char*, const auto& result, int32_t) {
    beyond_token |= result && static_cast<const void*>(&result) != &p.token;
  });
  p.task = p.random_val ? Task::kRandomSample : beyond_token ? Task::kLogprobs : Task::kSample;
  if (p.task == Task::kRandomSample) {
    if (beyond_token || p.key || p.min_p) {
      return invalid_argument("random_val takes no key and no min_p, and gives only a token");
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
  return {};
}

}  // namespace

Status set_options(const Attributes& attributes, Problem& problem) {
  problem.temperature_last = attributes.temperature_last;
  problem.all_greedy = attributes.all_greedy;
  JAX_SAMPLE_TRY(set_vocabulary(attributes, problem));
  JAX_SAMPLE_TRY(set_noise(attributes, problem));
  JAX_SAMPLE_TRY(set_kind(attributes.kind, problem));
  return set_task(problem);
}

}  // namespace jax_sample
