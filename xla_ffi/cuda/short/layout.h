// How the short route deals a row's tokens to its lanes. Results never depend on this, only the
// time does. It needs no CUDA.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/tuning.h"

namespace jax_sample::cuda {

// An octet is this many consecutive tokens. A row's octets go to its lanes in turn.
constexpr int32_t kOctet = 8;

// A warp holds its rows as float32 in shared memory, and this takes 32 KiB of it.
constexpr int32_t kMostShortVocab = 8192;

struct ShortLayout {
  // A lane has more octets than this only if its row has a whole warp.
  static constexpr int32_t kUsualOctets = 4;
  static constexpr uint32_t kMostBlockThreads = 128;

  int32_t log2_lanes;  // of one row, from 0 to 5
  int32_t octets;      // of one lane

  // Every lane repeats the Rule's own steps, so a row takes as few as it can, unless the batch
  // would then leave the chip idle. `least_lanes` overrides that exception if it is not 0.
  ShortLayout(int64_t rows, int32_t vocab, int64_t least_lanes) : log2_lanes(0) {
    octets = (vocab - 1) / kOctet + 1;
    const auto too_few = [&](int64_t lanes) {
      return least_lanes ? lanes < least_lanes
                         : octets > 1 && rows * lanes < tuning::kLanesOfBusyChip;
    };
    while (log2_lanes < 5 && (octets > kUsualOctets || too_few(1 << log2_lanes))) {
      ++log2_lanes, octets = (octets + 1) / 2;
    }
  }

  uint32_t bytes_per_lane() const { return octets * kOctet * sizeof(float); }

  // Small blocks of long rows pack a multiprocessor's shared memory best.
  uint32_t block_threads() const { return octets <= kUsualOctets ? kMostBlockThreads : 32; }
};

}  // namespace jax_sample::cuda
