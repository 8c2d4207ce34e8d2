// The calls that a handler has seen, told apart without decoding them.
#pragma once

#include <mutex>
#include <string_view>
#include <unordered_set>

#include "xla/ffi/api/ffi.h"

namespace jax_sample {

class SeenCalls {
 public:
  // A hash of the device and of all that can decide a call's kernels: its attributes, and its
  // buffers' types and shapes.
  static uint64_t signature(const XLA_FFI_CallFrame& frame, int device) {
    uint64_t hash = device;
    const auto mix = [&](uint64_t word) {
      hash = ((hash << 23 | hash >> 41) ^ word) * 0x9e3779b97f4a7c15;
    };
    const auto mix_bytes = [&](const void* bytes, size_t size) {
      mix(std::hash<std::string_view>()({static_cast<const char*>(bytes), size}));
    };
    const auto mix_buffers = [&](void* const* buffers, int64_t count) {
      for (int64_t at = 0; at < count; ++at) {
        const auto& buffer = *static_cast<const XLA_FFI_Buffer*>(buffers[at]);
        mix(buffer.dtype), mix_bytes(buffer.dims, buffer.rank * sizeof(*buffer.dims));
      }
    };
    mix_buffers(frame.args.args, frame.args.size), mix_buffers(frame.rets.rets, frame.rets.size);
    for (int64_t at = 0; at < frame.attrs.size; ++at) {
      mix_bytes(frame.attrs.names[at]->ptr, frame.attrs.names[at]->len);
      if (frame.attrs.types[at] == XLA_FFI_AttrType_STRING) {
        const auto& text = *static_cast<const XLA_FFI_ByteSpan*>(frame.attrs.attrs[at]);
        mix_bytes(text.ptr, text.len);
      } else if (frame.attrs.types[at] == XLA_FFI_AttrType_SCALAR) {
        const auto& scalar = *static_cast<const XLA_FFI_Scalar*>(frame.attrs.attrs[at]);
        mix_bytes(scalar.value, xla::ffi::ByteWidth(xla::ffi::DataType(scalar.dtype)));
      }
    }
    return hash;
  }

  bool has(uint64_t signature) {
    const std::lock_guard lock(mutex_);
    return signatures_.count(signature);
  }

  void add(uint64_t signature) {
    const std::lock_guard lock(mutex_);
    signatures_.insert(signature);
  }

 private:
  std::mutex mutex_;
  std::unordered_set<uint64_t> signatures_;
};

}  // namespace jax_sample
