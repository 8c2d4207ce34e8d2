// From an FFI call to a checked Problem. Nothing that Python checked is trusted.
//
// All targets share one calling convention, which docs/internals.md describes: the attributes
// `operands` and `results` name the buffers, in order.
#pragma once

#include <optional>
#include <vector>

#include "binding/attributes.h"
#include "core/verification.h"
#include "xla/ffi/api/ffi.h"

namespace jax_sample {

namespace ffi = xla::ffi;

struct Call {
  Problem problem;
  Workspaces workspaces;
  Attributes attributes;
  // A call whose first result is `num_accepted` has these in place of the first two.
  std::optional<Verification> verification;
  VerificationWorkspaces verification_workspaces;
};

// The call must have its attributes already.
Status decode_buffers(const std::vector<ffi::AnyBuffer>& operands,
                      const std::vector<ffi::AnyBuffer>& results, Call& call);

Status decode(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes,
              Call& call);

ffi::Error to_ffi(const Status& status);

template <ffi::ExecutionStage kStage = ffi::ExecutionStage::kExecute>
auto bind_call() {
  return ffi::Ffi::Bind<kStage>().RemainingArgs().RemainingRets().Attrs();
}

}  // namespace jax_sample
