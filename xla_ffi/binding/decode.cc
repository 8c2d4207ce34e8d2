#include "binding/decode.h"

#include <algorithm>
#include <optional>
#include <sstream>
#include <vector>

namespace jax_sample {
namespace {

using Dimensions = ffi::AnyBuffer::Dimensions;

template <class... Parts>
Status refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  return invalid_argument(message.str());
}

std::string describe(Dimensions dimensions) {
  std::string text;
  for (const int64_t size : dimensions) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

// The operands or the results of a call, to be taken by name.
class NamedBuffers {
 public:
  template <class BufferAt>
  Status fill(const ffi::Dictionary& attributes, std::string_view list, size_t count,
              BufferAt buffer_at) {
    std::string_view names;
    JAX_SAMPLE_TRY(read_attribute(attributes, list, names));
    const size_t named = names.empty() ? 0 : std::count(names.begin(), names.end(), ' ') + 1;
    if (named != count)
      return refuse("attribute ", list, " names ", named, " buffers, not ", count);
    buffers_.reserve(count);
    for (size_t at = 0; at < count; ++at) {
      const std::string_view name = names.substr(0, names.find(' '));
      buffers_.emplace_back(name, buffer_at(at));
      names.remove_prefix(std::min(name.size() + 1, names.size()));
    }
    return {};
  }

  std::optional<ffi::AnyBuffer> take(std::string_view name) {
    const auto found = std::find_if(buffers_.begin(), buffers_.end(),
                                    [&](const auto& named) { return named.first == name; });
    if (found == buffers_.end()) return std::nullopt;
    const ffi::AnyBuffer buffer = found->second;
    buffers_.erase(found);
    return buffer;
  }

  const ffi::AnyBuffer* front() const { return buffers_.empty() ? nullptr : &buffers_[0].second; }

  Status check_all_taken() const {
    if (buffers_.empty()) return {};
    return refuse("buffer '", buffers_[0].first, "' is unknown or repeated");
  }

 private:
  std::vector<std::pair<std::string_view, ffi::AnyBuffer>> buffers_;
};

class Decoder {
 public:
  Decoder(NamedBuffers& operands, NamedBuffers& results, Problem& problem)
      : operands_(operands), results_(results), problem_(problem) {}

  // The first result has the batch's shape. Operands have its rank, and axes that are full or 1.
  Status batch(int64_t noise_axes) {
    if (!results_.front()) return refuse("the call has no result");
    shape_ = results_.front()->dimensions();
    Batch& batch = problem_.batch;
    const size_t rows = results_.front()->element_count();
    if (rows > INT32_MAX) return refuse("the batch has ", rows, " rows; the most is 2^31 - 1");
    batch.rows = rows;
    if (rows == 0) return {};
    int kept = 0;
    for (size_t axis = shape_.size(); axis-- > 0;) {
      if (shape_[axis] == 1) continue;
      if (axis < 63 && noise_axes >> axis & 1) {
        problem_.noise_axes |= 1u << kept;
        problem_.noise_rows *= shape_[axis];
      }
      batch.all_axes |= 1u << kept;
      batch.sizes[kept++] = shape_[axis];
    }
    return {};
  }

  Status logits() {
    const auto buffer = operands_.take("logits");
    if (!buffer) return refuse("the call has no logits");
    switch (buffer->element_type()) {
      case ffi::F16:
        problem_.type = LogitType::kFloat16;
        break;
      case ffi::BF16:
        problem_.type = LogitType::kBFloat16;
        break;
      case ffi::F32:
        problem_.type = LogitType::kFloat32;
        break;
      case ffi::F64:
        problem_.type = LogitType::kFloat64;
        break;
      default:
        return refuse("logits are ", buffer->element_type(),
                      "; the supported types are float16, bfloat16, float32 and float64");
    }
    JAX_SAMPLE_TRY(broadcast("logits", *buffer, &problem_.vocab, problem_.logits));
    return problem_.vocab > 0 ? Status{} : refuse("logits have no tokens");
  }

  // Every operand has one axis after the batch's.
  template <ffi::DataType kType, class T>
  Status operand_of_any_width(std::string_view name, Operand<T>& operand, int32_t& width) {
    const auto buffer = operands_.take(name);
    if (!buffer) return {};
    JAX_SAMPLE_TRY(check_type(name, *buffer, kType));
    return broadcast(name, *buffer, &width, operand);
  }

  template <ffi::DataType kType, class T>
  Status operand(std::string_view name, Operand<T>& operand, int32_t wanted = 1) {
    int32_t width = wanted;
    JAX_SAMPLE_TRY(operand_of_any_width<kType>(name, operand, width));
    return width == wanted ? Status{} : refuse(name, " has ", width, " values a row, not ", wanted);
  }

  template <class T>
  Status result(std::string_view name, T*& data, int32_t* width = nullptr) {
    const auto buffer = results_.take(name);
    if (!buffer) return {};
    JAX_SAMPLE_TRY(check_type(name, *buffer, std::is_same_v<T, float> ? ffi::F32 : ffi::S32));
    JAX_SAMPLE_TRY(check_rank(name, *buffer, width));
    if (!std::equal(shape_.begin(), shape_.end(), buffer->dimensions().begin())) {
      return mismatch(name, *buffer);
    }
    data = static_cast<T*>(buffer->untyped_data());
    return {};
  }

 private:
  static Status check_type(std::string_view name, ffi::AnyBuffer buffer, ffi::DataType type) {
    if (buffer.element_type() == type) return {};
    return refuse(name, " is ", buffer.element_type(), "; the supported type is ", type);
  }

  Status mismatch(std::string_view name, ffi::AnyBuffer buffer) const {
    return refuse(name, " has shape ", describe(buffer.dimensions()),
                  ", which does not fit the batch ", describe(shape_));
  }

  Status check_rank(std::string_view name, ffi::AnyBuffer buffer, int32_t* width) const {
    const Dimensions dimensions = buffer.dimensions();
    if (dimensions.size() != shape_.size() + (width != nullptr)) return mismatch(name, buffer);
    if (!width) return {};
    if (dimensions.back() > INT32_MAX) return refuse(name, " has a last axis of 2^31 or more");
    *width = dimensions.back();
    return {};
  }

  template <class T>
  Status broadcast(std::string_view name, ffi::AnyBuffer buffer, int32_t* width,
                   Operand<T>& operand) const {
    JAX_SAMPLE_TRY(check_rank(name, buffer, width));
    uint64_t bit = 1;
    for (size_t axis = shape_.size(); axis-- > 0;) {
      const int64_t size = buffer.dimensions()[axis];
      if (size != 1 && size != shape_[axis]) return mismatch(name, buffer);
      if (size != 1) operand.axes |= bit;
      if (shape_[axis] != 1) bit <<= 1;
    }
    operand.data = static_cast<const T*>(buffer.untyped_data());
    return {};
  }

  NamedBuffers &operands_, &results_;
  Problem& problem_;
  Dimensions shape_;
};

Status decode_buffers(Decoder& decoder, Problem& p) {
  JAX_SAMPLE_TRY(decoder.logits());
  JAX_SAMPLE_TRY(decoder.operand_of_any_width<ffi::S32>("bitmask", p.bitmask, p.mask_words));
  JAX_SAMPLE_TRY(decoder.operand<ffi::U32>("key", p.key, 2));
  JAX_SAMPLE_TRY(decoder.operand<ffi::U32>("noise_place", p.noise_place, 2));
  JAX_SAMPLE_TRY(decoder.operand<ffi::F32>("temperature", p.temperature));
  JAX_SAMPLE_TRY(decoder.operand<ffi::S32>("top_k", p.top_k));
  JAX_SAMPLE_TRY(decoder.operand<ffi::F32>("top_p", p.top_p));
  JAX_SAMPLE_TRY(decoder.operand<ffi::F32>("min_p", p.min_p));
  JAX_SAMPLE_TRY(decoder.operand<ffi::F32>("random_val", p.random_val));
  JAX_SAMPLE_TRY(decoder.operand<ffi::S32>("given_token", p.given_token));

  int32_t top_logprobs = 0;
  JAX_SAMPLE_TRY(decoder.result("token", p.token));
  JAX_SAMPLE_TRY(decoder.result("logprob", p.logprob));
  JAX_SAMPLE_TRY(decoder.result("num_kept", p.num_kept));
  JAX_SAMPLE_TRY(decoder.result("row_max", p.row_max));
  JAX_SAMPLE_TRY(decoder.result("cut_logit", p.cut_logit));
  JAX_SAMPLE_TRY(decoder.result("cut_index", p.cut_index));
  JAX_SAMPLE_TRY(decoder.result("top_tokens", p.top_tokens, &p.top_n));
  JAX_SAMPLE_TRY(decoder.result("top_logprobs", p.top_logprobs, &top_logprobs));
  if (top_logprobs != p.top_n || p.top_n > p.vocab) {
    return refuse("top_tokens has ", p.top_n, " entries a row and top_logprobs ", top_logprobs,
                  "; they must be equal and at most ", p.vocab);
  }
  return {};
}

Status decode_options(const ffi::Dictionary& attributes, Problem& p) {
  JAX_SAMPLE_TRY(read_attribute(attributes, "high_noise", p.high_noise));
  JAX_SAMPLE_TRY(read_attribute(attributes, "temperature_last", p.temperature_last));
  JAX_SAMPLE_TRY(read_attribute(attributes, "all_greedy", p.all_greedy));
  std::string_view kind = "filtered";
  JAX_SAMPLE_TRY(read_attribute(attributes, "kind", kind));
  if (kind == "raw") {
    p.kind = LogprobKind::kRaw;
  } else if (kind == "tempered") {
    p.kind = LogprobKind::kTempered;
  } else if (kind != "filtered") {
    return refuse("kind is '", kind, "', not raw, tempered or filtered");
  }
  return {};
}

Status choose_task(Problem& p) {
  const bool beyond_token =
      p.logprob || p.num_kept || p.row_max || p.cut_logit || p.cut_index || p.top_n;
  p.task = p.random_val.data ? Task::kRandomSample : beyond_token ? Task::kLogprobs : Task::kSample;
  if (p.batch.rows == 0) return {};
  if (p.task == Task::kRandomSample) {
    if (beyond_token || p.key.data || p.min_p.data) {
      return refuse("random_val takes no key and no min_p, and gives only a token");
    }
    return {};
  }
  if (p.type == LogitType::kFloat64) {
    return refuse(
        "float64 logits need random_val; the supported types without it are float16, "
        "bfloat16 and float32");
  }
  if (!p.key.data && (p.token || (p.logprob && !p.given_token.data))) {
    return refuse("drawing a token needs a key or random_val");
  }
  return {};
}

}  // namespace

Status decode(ffi::RemainingArgs args, ffi::RemainingRets rets, ffi::Dictionary attributes,
              Call& call) {
  NamedBuffers operands, results;
  JAX_SAMPLE_TRY(operands.fill(attributes, "operands", args.size(),
                               [&](size_t at) { return *args.get<ffi::AnyBuffer>(at); }));
  JAX_SAMPLE_TRY(results.fill(attributes, "results", rets.size(),
                              [&](size_t at) { return **rets.get<ffi::AnyBuffer>(at); }));
  if (const auto workspace = results.take("workspace")) {
    call.workspace = workspace->untyped_data();
    call.workspace_bytes = workspace->size_bytes();
  }
  int64_t noise_axes = 0;
  JAX_SAMPLE_TRY(read_attribute(attributes, "noise_axes", noise_axes));
  Decoder decoder(operands, results, call.problem);
  JAX_SAMPLE_TRY(decoder.batch(noise_axes));
  JAX_SAMPLE_TRY(decode_buffers(decoder, call.problem));
  JAX_SAMPLE_TRY(operands.check_all_taken());
  JAX_SAMPLE_TRY(results.check_all_taken());
  JAX_SAMPLE_TRY(decode_options(attributes, call.problem));
  return choose_task(call.problem);
}

ffi::Error to_ffi(const Status& status) {
  if (status.ok()) return ffi::Error::Success();
  const bool invalid = status.code == Status::kInvalidArgument;
  return {invalid ? ffi::ErrorCode::kInvalidArgument : ffi::ErrorCode::kInternal,
          "jax_sample: " + status.message};
}

}  // namespace jax_sample
