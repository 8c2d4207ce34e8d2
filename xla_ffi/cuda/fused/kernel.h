#pragma once

#include "core/problem.h"

namespace jax_sample::cuda {

// Where each word of a row's Settings comes from, so that a block's warps can fetch one each.
struct SettingsSources {
  static constexpr int kWords = sizeof(Settings) / sizeof(uint32_t);

  struct Source {
    const uint32_t* data;  // null if the operand was left out
    AxisSet axes;
    uint32_t stride, absent;
  } words[kWords];
};

struct FusedKernel {
  const void* function;  // takes SettingsSources and a Problem
  uint32_t shared_bytes_per_thread;
};

template <class Logit>
FusedKernel fused_kernel(Task task);

}  // namespace jax_sample::cuda
