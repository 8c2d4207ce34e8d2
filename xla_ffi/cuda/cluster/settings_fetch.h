// Problem::settings_of for the cluster kernel. A row's settings decide what its first pass does, so
// they come by asynchronous copies to shared memory, while the start of the row is on its way.
#pragma once

#ifdef __CUDACC__
#include <cuda_pipeline_primitives.h>
#endif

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

#ifdef __CUDACC__
  // This only starts the copies. They have landed after __pipeline_wait_prior and a block barrier.
  JAX_SAMPLE_INLINE void fetch(const Batch& batch, uint32_t row, uint32_t* shared_words) const {
    if (threadIdx.x % 32 != 0) return;
#pragma unroll 1
    for (uint32_t at = threadIdx.x / 32; at < kWords; at += blockDim.x / 32) {
      const Source& source = words[at];
      if (source.data) {
        const uint64_t place = batch.place(row, source.axes) * source.stride;
        __pipeline_memcpy_async(shared_words + at, source.data + place, sizeof(uint32_t));
      } else {
        shared_words[at] = source.absent;
      }
    }
    __pipeline_commit();
  }
#else
  static SettingsSources of(const Problem& problem) {
    SettingsSources sources;
    Settings absent;
    for_each_setting(problem, absent, [&](auto, const auto& operand, auto* value, uint32_t width) {
      const auto* data = reinterpret_cast<const uint32_t*>(operand.data);
      const size_t first = (reinterpret_cast<char*>(value) - reinterpret_cast<char*>(&absent)) / 4;
      for (uint32_t at = 0; at < width; ++at) {
        sources.words[first + at] = {operand ? data + at : nullptr, operand.axes, width,
                                     bit_cast<uint32_t>(value[at])};
      }
    });
    return sources;
  }
#endif
};

}  // namespace jax_sample::cuda
