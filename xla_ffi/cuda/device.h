// What a launch needs to know about the current device, and about a kernel as compiled for it.
#pragma once

#include <algorithm>

#include "cuda/dispatch.h"
#include "cuda/errors.h"

namespace jax_sample::cuda {

struct Device {
  int sms;
  int shared_bytes;  // the most that one block may have
  // Whether the kernel was compiled with Hopper's clusters and early launches. A newer card that
  // runs older code has neither.
  bool has_hopper_code;
  cudaFuncAttributes kernel;

  bool can_start_early(LaunchOverrides overrides) const {
    return has_hopper_code && !overrides.before_hopper();
  }
};

inline Status query_device(const void* kernel, Device& device) {
  int ordinal;
  JAX_SAMPLE_TRY(check(cudaGetDevice(&ordinal), "finding the device"));
  JAX_SAMPLE_TRY(check(cudaFuncGetAttributes(&device.kernel, kernel), "loading a kernel"));
  const auto query = [&](cudaDeviceAttr attribute, int& value) {
    return check(cudaDeviceGetAttribute(&value, attribute, ordinal), "querying the device");
  };
  JAX_SAMPLE_TRY(query(cudaDevAttrMultiProcessorCount, device.sms));
  JAX_SAMPLE_TRY(query(cudaDevAttrMaxSharedMemoryPerBlockOptin, device.shared_bytes));
  device.has_hopper_code = device.kernel.ptxVersion >= 90;
  // Turing's code keeps to Turing's limit on any card, so that a later card can test all of it.
  if (device.kernel.ptxVersion < 80) device.shared_bytes = std::min(device.shared_bytes, 64 << 10);
  return {};
}

}  // namespace jax_sample::cuda
