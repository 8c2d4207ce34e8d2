#include "binding/decode.h"

#include <algorithm>
#include <optional>
#include <vector>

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
  template <class BufferAt>
  Status fill(std::string_view list, std::string_view names, size_t count, BufferAt buffer_at) {
    const size_t named = names.empty() ? 0 : std::count(names.begin(), names.end(), ' ') + 1;
    if (named != count)
      return invalid_argument("attribute ", list, " names ", named, " buffers, not ", count);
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
    return invalid_argument("buffer '", buffers_[0].first, "' is unknown or repeated");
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
    if (!results_.front()) return invalid_argument("the call has no result");
    shape_ = results_.front()->dimensions();
    Batch& batch = problem_.batch;
    const size_t rows = results_.front()->element_count();
    if (rows > INT32_MAX)
      return invalid_argument("the batch has ", rows, " rows; the most is 2^31 - 1");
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

  template <class T>
  Status operand(std::string_view name, Operand<T>& operand, int32_t width) {
    const auto buffer = operands_.take(name);
    if (!buffer) return std::is_void_v<T> ? invalid_argument("the call has no logits") : Status{};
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
    const auto buffer = results_.take(name);
    if (!buffer) return {};
    JAX_SAMPLE_TRY(check_type(name, *buffer, result.data));
    JAX_SAMPLE_TRY(read_width(name, *buffer, width, result.width));
    if (!std::equal(shape_.begin(), shape_.end(), buffer->dimensions().begin())) {
      return mismatch(name, *buffer);
    }
    result.data = static_cast<T*>(buffer->untyped_data());
    return {};
  }

 private:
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
  Dimensions shape_;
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

Status decode_buffers(Decoder& decoder, Problem& problem) {
  Status status;
  for_each_operand(problem, [&](const char* name, auto& operand, int32_t width) {
    if (status.ok()) status = decoder.operand(name, operand, width);
  });
  for_each_result(problem, [&](const char* name, auto& result, int32_t width) {
    if (status.ok()) status = decoder.result(name, result, width);
  });
  return status;
}

}  // namespace

Status decode(ffi::RemainingArgs args, ffi::RemainingRets rets, ffi::Dictionary attributes,
              Call& call) {
  JAX_SAMPLE_TRY(decode_attributes(attributes, call.attributes));
  NamedBuffers operands, results;
  JAX_SAMPLE_TRY(operands.fill("operands", call.attributes.operands, args.size(),
                               [&](size_t at) { return *args.get<ffi::AnyBuffer>(at); }));
  JAX_SAMPLE_TRY(results.fill("results", call.attributes.results, rets.size(),
                              [&](size_t at) { return **rets.get<ffi::AnyBuffer>(at); }));
  for_each_workspace(call.workspaces, [&](const char* name, Workspace& workspace) {
    if (const auto buffer = results.take(name)) {
      workspace = {buffer->untyped_data(), buffer->size_bytes()};
    }
  });
  Decoder decoder(operands, results, call.problem);
  JAX_SAMPLE_TRY(decoder.batch(call.attributes.noise_axes));
  JAX_SAMPLE_TRY(decode_buffers(decoder, call.problem));
  JAX_SAMPLE_TRY(operands.check_all_taken());
  JAX_SAMPLE_TRY(results.check_all_taken());
  return set_options(call.attributes, call.problem);
}

ffi::Error to_ffi(const Status& status) {
  if (status.ok()) return ffi::Error::Success();
  const bool invalid = status.code == Status::kInvalidArgument;
  return {invalid ? ffi::ErrorCode::kInvalidArgument : ffi::ErrorCode::kInternal,
          "jax_sample: " + status.message};
}

}  // namespace jax_sample
