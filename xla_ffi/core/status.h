#pragma once

#include <string>

namespace jax_sample {

struct [[nodiscard]] Status {
  enum Code { kOk, kInvalidArgument, kDeviceError };

  Code code = kOk;
  std::string message;

  bool ok() const { return code == kOk; }
};

inline Status invalid_argument(std::string message) {
  return {Status::kInvalidArgument, std::move(message)};
}

#define JAX_SAMPLE_TRY(expression)                                            \
  do {                                                                        \
    if (::jax_sample::Status tried = (expression); !tried.ok()) return tried; \
  } while (false)

}  // namespace jax_sample
