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

// The start of a later row, which a block sends for once its own first pass is over.
struct ReadAhead {
  uint32_t rows, bytes;
};

struct FusedKernel {
  const void* function;  // takes SettingsSources, a Problem and a ReadAhead
  uint32_t shared_bytes_per_thread;
};

template <class Logit>
FusedKernel fused_kernel(Task task);

}  // namespace jax_sample::cuda
