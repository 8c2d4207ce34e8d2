#include "binding/decode.h"

#include <algorithm>

namespace jax_sample {
namespace {

using Dimensions = ffi::AnyBuffer::Dimensions;

constexpr ffi::DataType data_type(const float*) { return ffi::F32; }
constexpr ffi::DataType data_type(const int32_t*) { return ffi::S32; }
constexpr ffi::DataType data_type(const uint32_t*) { return ffi::U32; }

std::string describe(Dimensions dimensions) {
  std::string text;
  for (const int64_t size : dimensions) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

// The operands or the results of a call, to be taken by name.
class NamedBuffers {
 public:
  Status fill(std::string_view list, std::string_view names,
              const std::vector<ffi::AnyBuffer>& buffers) {
    const size_t count = buffers.size();
    const size_t named = names.empty() ? 0 : std::count(names.begin(), names.end(), ' ') + 1;
    if (named != count)
      return invalid_argument("attribute ", list, " names ", named, " buffers, not ", count);
    buffers_.reserve(count);
    for (size_t at = 0; at < count; ++at) {
      const std::string_view name = names.substr(0, names.find(' '));
      buffers_.emplace_back(name, buffers[at]);
      names.remove_prefix(std::min(name.size() + 1, names.size()));
    }
    return {};
  }

  // Takes the buffer whose name is `prefix` and then `name`.
  std::optional<ffi::AnyBuffer> take(std::string_view prefix, std::string_view name) {
    const auto found = std::find_if(buffers_.begin(), buffers_.end(), [&](const auto& named) {
      const std::string_view own = named.first;
      return own.size() == prefix.size() + name.size() && own.substr(prefix.size()) == name &&
             own.substr(0, prefix.size()) == prefix;
    });
    if (found == buffers_.end()) return std::nullopt;
    const ffi::AnyBuffer buffer = found->second;
    buffers_.erase(found);
    return buffer;
  }

  const ffi::AnyBuffer* front() const { return buffers_.empty() ? nullptr : &buffers_[0].second; }

  void take_workspace(std::string_view prefix, std::string_view name, Workspace& workspace) {
    if (const auto buffer = take(prefix, name))
      workspace = {buffer->untyped_data(), buffer->size_bytes()};
  }

  void take_workspaces(std::string_view prefix, Workspaces& workspaces) {
    for_each_workspace(workspaces, [&](const char* name, Workspace& workspace) {
      take_workspace(prefix, name, workspace);
    });
  }

  Status check_all_taken() const {
    if (buffers_.empty()) return {};
    return invalid_argument("buffer '", buffers_[0].first, "' is unknown or repeated");
  }

 private:
  std::vector<std::pair<std::string_view, ffi::AnyBuffer>> buffers_;
};

// Decodes the buffers of one problem, whose names start with `prefix`.
class Decoder {
 public:
  Decoder(NamedBuffers& operands, NamedBuffers& results, Problem& problem,
          std::string_view prefix = "")
      : operands_(operands), results_(results), problem_(problem), prefix_(prefix) {}

  // These two are visitors for the tables of buffers. They do nothing after the first error.
  auto operands() {
    return [this](const char* name, auto& buffer, int32_t width) {
      if (status_.ok()) status_ = operand(name, buffer, width);
    };
  }
  auto results() {
    return [this](const char* name, auto& buffer, int32_t width) {
      if (status_.ok()) status_ = result(name, buffer, width);
    };
  }
  const Status& status() const { return status_; }

  // Operands have the batch's rank and one more, and batch axes that are full or 1.
  Status batch(Dimensions shape, int64_t noise_axes = 0) {
    shape_ = shape;
    Batch& batch = problem_.batch;
    double rows = 1;
    for (const int64_t size : shape) rows *= size;
    if (rows > INT32_MAX)
      return invalid_argument("the batch has ", int64_t(rows), " rows; the most is 2^31 - 1");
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

 private:
  template <class T>
  Status operand(std::string_view name, Operand<T>& operand, int32_t width) {
    const auto buffer = operands_.take(prefix_, name);
    if (!buffer) return {};
    JAX_SAMPLE_TRY(check_type(name, *buffer, operand.data));
    JAX_SAMPLE_TRY(read_width(name, *buffer, width, operand.width));
    uint64_t bit = 1;
    for (size_t axis = shape_.size(); axis-- > 0;) {
      const int64_t size = buffer->dimensions()[axis];
      if (size != 1 && size != shape_[axis]) return mismatch(name, *buffer);
      if (size != 1) operand.axes |= bit;
      if (shape_[axis] != 1) bit <<= 1;
    }
    operand.data = static_cast<const T*>(buffer->untyped_data());
    return {};
  }

  template <class T>
  Status result(std::string_view name, Result<T>& result, int32_t width) {
    const auto buffer = results_.take(prefix_, name);
    if (!buffer) return {};
    JAX_SAMPLE_TRY(check_type(name, *buffer, result.data));
    JAX_SAMPLE_TRY(read_width(name, *buffer, width, result.width));
    if (!std::equal(shape_.begin(), shape_.end(), buffer->dimensions().begin())) {
      return mismatch(name, *buffer);
    }
    result.data = static_cast<T*>(buffer->untyped_data());
    return {};
  }

  template <class T>
  static Status check_type(std::string_view name, ffi::AnyBuffer buffer, const T* data) {
    if (buffer.element_type() == data_type(data)) return {};
    return invalid_argument(name, " is ", buffer.element_type(), "; the supported type is ",
                            data_type(data));
  }

  // Only the logits have no fixed type. Theirs becomes the problem's.
  Status check_type(std::string_view, ffi::AnyBuffer logits, const void*) {
    constexpr std::pair<ffi::DataType, LogitType> kTypes[] = {{ffi::F16, LogitType::kFloat16},
                                                              {ffi::BF16, LogitType::kBFloat16},
                                                              {ffi::F32, LogitType::kFloat32},
                                                              {ffi::F64, LogitType::kFloat64}};
    for (const auto& [theirs, ours] : kTypes) {
      problem_.type = ours;
      if (logits.element_type() == theirs) return {};
    }
    return invalid_argument("logits are ", logits.element_type(),
                            "; the supported types are float16, bfloat16, float32 and float64");
  }

  Status mismatch(std::string_view name, ffi::AnyBuffer buffer) const {
    return invalid_argument(name, " has shape ", describe(buffer.dimensions()),
                            ", which does not fit the batch ", describe(shape_));
  }

  Status read_width(std::string_view name, ffi::AnyBuffer buffer, int32_t wanted,
                    int32_t& width) const {
    const Dimensions dimensions = buffer.dimensions();
    if (dimensions.size() != shape_.size() + (wanted != kNoAxis)) return mismatch(name, buffer);
    const int64_t size = wanted == kNoAxis ? 0 : dimensions.back();
    if (size > INT32_MAX) return invalid_argument(name, " has a last axis of 2^31 or more");
    width = size;
    if (wanted == kAnyWidth || width == wanted) return {};
    return invalid_argument(name, " has ", width, " values a row, not ", wanted);
  }

  NamedBuffers &operands_, &results_;
  Problem& problem_;
  std::string_view prefix_;
  Dimensions shape_;
  Status status_;
};

Status decode_attributes(const ffi::Dictionary& given, Attributes& attributes) {
  for (const std::string_view name : given) {
    JAX_SAMPLE_TRY(read_attribute(attributes, name, [&](auto& member) {
      const auto value = given.get<std::decay_t<decltype(member)>>(name);
      if (value) member = *value;
      return bool(value);
    }));
  }
  return {};
}

Status decode_problem(NamedBuffers& operands, NamedBuffers& results, Call& call) {
  results.take_workspaces("", call.workspaces);
  if (!results.front()) return invalid_argument("the call has no result");
  Decoder decoder(operands, results, call.problem);
  JAX_SAMPLE_TRY(decoder.batch(results.front()->dimensions(), call.attributes.noise_axes));
  for_each_operand(call.problem, decoder.operands());
  for_each_result(call.problem, decoder.results());
  return decoder.status();
}

Status decode_verification(NamedBuffers& operands, NamedBuffers& results, Call& call) {
  Verification& v = call.verification.emplace();
  VerificationWorkspaces& workspaces = call.verification_workspaces;
  results.take_workspaces("", workspaces.target);
  results.take_workspaces("draft_", workspaces.draft);
  results.take_workspace("", kVerificationWorkspace, workspaces.own);

  const Dimensions sequences = results.front()->dimensions();
  Decoder of_sequences(operands, results, v.sequences);
  JAX_SAMPLE_TRY(of_sequences.batch(sequences, call.attributes.noise_axes));
  of_sequences.operands()("key", v.sequences.key, 2);
  of_sequences.operands()("noise_place", v.sequences.noise_place, 2);
  for_each_own_buffer(v, of_sequences.operands(), of_sequences.results());
  JAX_SAMPLE_TRY(of_sequences.status());
  const int64_t length = v.draft_tokens.width;
  if (!v.sequences.key || !v.draft_tokens ||
      (v.verified_tokens && v.verified_tokens.width != length + 1)) {
    return invalid_argument(
        "num_accepted needs a key and draft_tokens, and verified_tokens must be one longer than "
        "those");
  }

  std::vector<int64_t> shape(sequences.begin(), sequences.end());
  shape.push_back(length + 1);
  Decoder of_target(operands, results, v.target);
  JAX_SAMPLE_TRY(of_target.batch(shape));
  for_each_operand(v.target, of_target.operands());
  JAX_SAMPLE_TRY(of_target.status());

  shape.back() = length;
  Decoder of_draft(operands, results, v.draft, "draft_");
  JAX_SAMPLE_TRY(of_draft.batch(shape));
  of_draft.operands()("logits", v.draft.logits, kAnyWidth);
  if (v.draft.logits) {
    of_draft.operands()("bitmask", v.draft.bitmask, kAnyWidth);
    for_each_edit_operand(v.draft, of_draft.operands());
  }
  return of_draft.status();
}

}  // namespace

Status decode_buffers(const std::vector<ffi::AnyBuffer>& given_operands,
                      const std::vector<ffi::AnyBuffer>& given_results, Call& call) {
  const Attributes& a = call.attributes;
  NamedBuffers operands, results;
  JAX_SAMPLE_TRY(operands.fill("operands", a.operands, given_operands));
  JAX_SAMPLE_TRY(results.fill("results", a.results, given_results));
  const bool verifies = a.results.substr(0, a.results.find(' ')) == "num_accepted";
  JAX_SAMPLE_TRY((verifies ? decode_verification : decode_problem)(operands, results, call));
  JAX_SAMPLE_TRY(operands.check_all_taken());
  JAX_SAMPLE_TRY(results.check_all_taken());
  return verifies ? set_options(a, *call.verification) : set_options(a, call.problem);
}

Status decode(ffi::RemainingArgs args, ffi::RemainingRets rets, ffi::Dictionary attributes,
              Call& call) {
  JAX_SAMPLE_TRY(decode_attributes(attributes, call.attributes));
  std::vector<ffi::AnyBuffer> operands, results;
  operands.reserve(args.size()), results.reserve(rets.size());
  for (size_t at = 0; at < args.size(); ++at) operands.push_back(*args.get<ffi::AnyBuffer>(at));
  for (size_t at = 0; at < rets.size(); ++at) results.push_back(**rets.get<ffi::AnyBuffer>(at));
  return decode_buffers(operands, results, call);
}

ffi::Error to_ffi(const Status& status) {
  if (status.ok()) return ffi::Error::Success();
  const bool invalid = status.code == Status::kInvalidArgument;
  return {invalid ? ffi::ErrorCode::kInvalidArgument : ffi::ErrorCode::kInternal,
          "jax_sample: " + status.message};
}

}  // namespace jax_sample
