// Success, or an error with its message.
#pragma once

#include <sstream>
#include <string>

namespace jax_sample {

struct [[nodiscard]] Status {
  enum Code { kOk, kInvalidArgument, kDeviceError };

  Code code = kOk;
  std::string message;

  bool ok() const { return code == kOk; }
};

template <class... Parts>
Status invalid_argument(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  return {Status::kInvalidArgument, message.str()};
}

#define JAX_SAMPLE_TRY(expression)                                            \
  do {                                                                        \
    if (::jax_sample::Status tried = (expression); !tried.ok()) return tried; \
  } while (false)

}  // namespace jax_sample
