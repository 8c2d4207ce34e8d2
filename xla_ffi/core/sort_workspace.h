// The CUB pipeline's workspace. This one routine both sizes and carves it, and needs no CUDA.
//
// Exported programs store the size, so it must never grow under the same FFI target name.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace jax_sample {

struct SortWorkspace {
  static constexpr size_t kAlignment = 256;
  // Keeps CUB's item counts within 32 bits, and bounds the workspace of a huge batch.
  static constexpr int64_t kChunkTokens = int64_t(1) << 28;

  int64_t chunk_rows;
  // Offsets from an aligned base. The running weights take the key buffer that the sort leaves
  // free, and the greedy path's winners take the first.
  size_t keys[2], indices[2];
  // The sort, the scan and ArgMax take turns with one temporary buffer. CUB's own size query needs
  // a GPU, so this is a generous formula, and the plan checks it against CUB's answer.
  size_t temporary, temporary_bytes;
  // A batch never needs more than its rows would one by one, so a shard's share is enough for it.
  size_t bytes = 0;

  SortWorkspace(int64_t rows, int64_t vocab)
      : chunk_rows(std::min(rows, std::max<int64_t>(kChunkTokens / vocab, 1))) {
    const size_t tokens = chunk_rows * vocab;
    keys[0] = carve(std::max<size_t>(8 * tokens, 16 * chunk_rows));
    keys[1] = carve(8 * tokens);
    for (size_t& buffer : indices) buffer = carve(4 * tokens);
    temporary_bytes = rows ? 2 * tokens + (48 << 10) : 0;
    temporary = carve(temporary_bytes);
    if (rows) bytes += kAlignment;  // room to align the base
  }

 private:
  size_t carve(size_t size) {
    const size_t offset = bytes;
    bytes += (size + kAlignment - 1) / kAlignment * kAlignment;
    return offset;
  }
};

}  // namespace jax_sample
