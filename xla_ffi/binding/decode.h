// From an FFI call to a checked Problem. Nothing that Python checked is trusted.
//
// All targets share one calling convention, which docs/internals.md describes: the attributes
// `operands` and `results` name the buffers, in order.
#pragma once

#include "core/problem.h"
#include "core/status.h"
#include "xla/ffi/api/ffi.h"

namespace jax_sample {

namespace ffi = xla::ffi;

struct Call {
  Problem problem;
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
};

Status decode(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes,
              Call& call);

// An attribute that may be left out. One of the wrong type is an error.
template <class T>
Status read_attribute(const ffi::Dictionary& attributes, std::string_view name, T& value) {
  if (!attributes.contains(name)) return {};
  const auto found = attributes.get<T>(name);
  if (!found) return invalid_argument("attribute " + std::string(name) + " has the wrong type");
  value = *found;
  return {};
}

ffi::Error to_ffi(const Status& status);

inline auto bind_call() { return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs(); }

}  // namespace jax_sample
