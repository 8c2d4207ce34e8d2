// How many threads a row gets. Results never depend on this, only the time does.
#pragma once

#include <algorithm>

#include "core/tree.h"
#include "cuda/cluster/kernel.h"
#include "cuda/tuning.h"

namespace jax_sample::cuda {

// Both are powers of two.
struct LaunchShape {
  int32_t block_threads, cluster_blocks;
};

struct DeviceLimits {
  int32_t sms;
  int32_t block_threads;   // as many as the card's shared memory allows
  int32_t cluster_blocks;  // 1 on a card without clusters
};

// What the rows will probably need. Their settings are on the device, so this is a guess from which
// settings were given.
enum class Work {
  kSparse,   // few tokens are kept: rows are read once, and cost about the same
  kOnePass,  // no filter: rows are read once, and differ in cost
  kDense,    // rows are read again, and differ in cost
};

inline Work likely_work(const Problem& p) {
  // Top-k and min-p that both vary by row suggest a server's batch, where some rows have neither.
  const bool mixed = p.top_k.axes && p.min_p.axes;
  const bool only_lists = p.top_tokens && !p.key && !p.log_total && !p.num_kept && !p.cut_index;
  if (p.all_greedy || only_lists || (!mixed && (p.top_k || (p.min_p && !p.top_p)))) {
    return Work::kSparse;
  }
  return p.key && p.noise.mode == NoiseMode::kLow && !mixed && !p.top_p ? Work::kOnePass
                                                                        : Work::kDense;
}

inline LaunchShape choose_launch_shape(const Problem& p, int64_t row_bytes,
                                       const DeviceLimits& device) {
  using namespace tuning;
  const int64_t rows = p.batch.rows / tree_nodes(p), sms = device.sms;
  // While the chip has room, a longer list spares a short row rounds of radix selection.
  if (p.vocab.size <= kMostOneBlockVocab && p.top_n() <= kMostOneBlockTopN) {
    return {p.vocab.size > 128 && rows <= sms ? 256 : 128, 1};
  }
  const Work work = likely_work(p);
  const bool sparse = work == Work::kSparse, many_rows = rows > sms;
  const bool long_rows = row_bytes > kLongRow, lists = p.top_k || p.task != Task::kSample;
  // Without hashing, rows cost about the same, and two large blocks for each fill the chip once.
  const bool one_wave = !draws_by_gumbel(p.task) && 2 * rows > sms;
  // The short list holds one token a thread, and ties can treble what it has to take.
  const bool long_list = sparse ? p.top_k || (p.top_tokens && !p.key)
                                : work == Work::kDense && lists && (many_rows || one_wave);
  // A longer list than that is cut by a histogram, whose bins are as many as the threads.
  LaunchShape shape = {p.top_logits ? 1024 : long_list ? 512 : 256, 1};

  // A cluster of 16 takes up one of the chip's few groups of SMs.
  const bool widest = work == Work::kDense || (!long_list && (long_rows || rows <= 8));
  const int32_t most_blocks = std::min(device.cluster_blocks, widest ? 16 : 8);
  const auto split_while = [&](auto too_few) {
    while (shape.cluster_blocks < most_blocks && too_few(shape.cluster_blocks)) {
      shape.cluster_blocks *= 2;
    }
  };
  // To occupy idle SMs:
  split_while([&](int64_t blocks) {
    const int64_t threads = 2 * blocks * shape.block_threads;
    return rows * threads <= sms * (sparse ? kSparseThreadsPerSm : kDenseThreadsPerSm) &&
           row_bytes / threads >= (sparse ? kSparseBytesPerThread : kDenseBytesPerThread);
  });
  // To even out the load:
  if (!sparse && !many_rows && !one_wave)
    split_while([&](int n) { return n < 8 && row_bytes > kLargeRow; });
  if (work == Work::kOnePass) split_while([&](int n) { return n < 2 && row_bytes > kMediumRow; });
  // To stay in L2 between passes:
  if (work == Work::kDense) {
    split_while([&](int n) {
      return row_bytes / n > (long_list ? kCachedShareOfLargeBlock : kCachedShare);
    });
  }

  if (device.cluster_blocks == 1 && row_bytes > kMediumRow) {
    // Without clusters, only a larger block can do any of that.
    if (!sparse) shape.block_threads = 512;
    if (!many_rows) shape.block_threads = 1024;
  } else if (sparse && !many_rows && 2 * rows > sms && row_bytes > kMediumRow) {
    shape = {long_rows ? 1024 : 512, 1};  // an SM a row, with nothing to exchange
  } else if (!sparse && long_rows && 2 * rows * shape.cluster_blocks <= sms) {
    shape.block_threads = 512;
  }
  // Many small blocks hide each other's serial steps best.
  if (sparse && !lists && rows > 4 * sms) shape.block_threads = 128;
  shape.block_threads = std::min(p.top_logits ? 1024 : shape.block_threads, device.block_threads);
  return shape;
}

// Short rows spend much of their time after the first pass. With one block each, those that start
// half a wave later can be on their way to L2 by then.
inline ReadAhead choose_read_ahead(const Problem& p, int64_t row_bytes, LaunchShape shape,
                                   const DeviceLimits& device) {
  const bool pays = likely_work(p) == Work::kSparse && row_bytes <= tuning::kLargeRow &&
                    shape.cluster_blocks == 1 && device.cluster_blocks > 1;
  if (!pays || p.parents || p.logits.axes != p.batch.all_axes) return {};
  const int64_t wave = device.sms * 1024 / shape.block_threads;
  if (p.batch.rows <= wave) return {};
  const int64_t bytes = std::clamp<int64_t>(row_bytes - 16, 0, 128 * shape.block_threads);
  return {uint32_t(wave / 2), uint32_t(bytes / 16 * 16)};
}

}  // namespace jax_sample::cuda
