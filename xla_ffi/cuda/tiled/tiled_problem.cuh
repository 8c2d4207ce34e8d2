// A Problem as the tiled kernels take it. They can be over in a microsecond, so each operand is
// reduced to a stride, which takes no branch.
#pragma once

#include "core/problem.h"
#include "core/tile_workspace.h"

namespace jax_sample::cuda {

struct TilePartial;

template <class T>
class Strided {
 public:
  Strided(Operand<T> operand, uint32_t width)
      : data_(reinterpret_cast<const char*>(operand.data)),
        row_bytes_(operand.axes ? width * sizeof(T) : 0),
        given_(data_ != nullptr) {}

  JAX_SAMPLE_INLINE const T* of_row(uint32_t row) const {
    return reinterpret_cast<const T*>(data_ + uint64_t(row) * row_bytes_);
  }

  JAX_SAMPLE_INLINE T read(uint32_t row, T absent) const { return given_ ? *of_row(row) : absent; }

 private:
  const char* data_;
  uint32_t row_bytes_, given_;
};

struct TiledProblem {
  TiledProblem(const Problem& p, void* workspace, uint32_t block_tiles)
      : logits(p.logits.data),
        partials(static_cast<TilePartial*>(workspace)),
        token(p.token),
        vocab(p.vocab),
        mask_words(p.mask_words),
        tiles(tiles_in_row(p.vocab)),
        block_tiles(block_tiles),
        rows_share_key(p.noise_axes != 0),
        all_greedy(p.all_greedy),
        temperature_last(p.temperature_last),
        key(p.key, 2),
        noise_place(p.noise_place, 2),
        bitmask(p.bitmask, p.mask_words),
        temperature(p.temperature, 1),
        min_p(p.min_p, 1),
        top_p(p.top_p, 1) {}

  // `noise_place` always names the row's stretch. Top-p is only there to be checked.
  JAX_SAMPLE_INLINE Settings settings_of(uint32_t row) const {
    Settings s;
    s.key[0] = key.of_row(row)[0], s.key[1] = key.of_row(row)[1];
    s.noise_place[0] = noise_place.read(row, rows_share_key ? row : 0);
    s.temperature = temperature.read(row, s.temperature);
    s.min_p = min_p.read(row, s.min_p);
    s.top_p = top_p.read(row, s.top_p);
    return s;
  }

  const void* logits;
  TilePartial* partials;
  int32_t* token;
  int32_t vocab, mask_words;
  uint32_t tiles, block_tiles;  // in a row, and for each block of the heats
  bool rows_share_key, all_greedy, temperature_last;
  Strided<uint32_t> key, noise_place, bitmask;
  Strided<float> temperature, min_p, top_p;
};

}  // namespace jax_sample::cuda
