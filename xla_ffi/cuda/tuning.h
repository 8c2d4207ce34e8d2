// The numbers that choose a route and the shape of its launch. They change times, and never
// results.
//
// All come from sweeps on Hopper. Other cards use the same, scaled by their number of SMs.
#pragma once

#include <cstdint>

namespace jax_sample::cuda::tuning {

constexpr int64_t kKiB = 1024;

// The short route. A row has at most a warp there, so it takes many rows to fill the chip.
constexpr int32_t kAlwaysShortVocab = 256;
// Selecting a cut takes it several passes, where a block sorts a short list once.
constexpr int32_t kMostShortVocabWithCut = 512, kLeastShortRowsWithCut = 1024;
// It takes a pass over the row for each token of a list. This bounds the tokens of all those
// passes.
constexpr int64_t kMostShortListWork = 1 << 16;
constexpr int64_t kLanesOfBusyChip = 1 << 16;

// The tiled routes. A shorter row would not fill one of their blocks.
constexpr int32_t kLeastTiledVocab = 4096;
// A list reads a tile again for each of its tokens, which beyond this is slower than a cluster.
constexpr int32_t kMostTiledTopN = 20;
// Up to this many tiles an SM, a draw hashes every token. Min-p leaves so few that pruning pays
// sooner.
constexpr int32_t kMostUnprunedTiles = 7, kMostUnprunedTilesWithMinP = 2;
// From this many tiles an SM, a warp takes two tiles, and then four. That spreads the cost of a
// block's start and prunes better, but the last such blocks leave the chip idle for longer.
constexpr int32_t kTilesForTwoAWarp = 360, kTilesForFourAWarp = 1440;

// The cluster kernel. A row of up to this many tokens has too little work to share among blocks.
constexpr int32_t kMostOneBlockVocab = 2048, kMostOneBlockTopN = 128;
// The sizes of a row from which it counts as medium, large and long.
constexpr int64_t kMediumRow = 32 * kKiB, kLargeRow = 128 * kKiB, kLongRow = 256 * kKiB;
// A block that reads its share of a row again finds it in L2 if that is this small.
constexpr int64_t kCachedShare = 80 * kKiB, kCachedShareOfLargeBlock = 256 * kKiB;
// Rows are split to occupy idle SMs until those have this many threads, with this many bytes each.
constexpr int32_t kSparseThreadsPerSm = 512, kDenseThreadsPerSm = 1024;
constexpr int32_t kSparseBytesPerThread = 32, kDenseBytesPerThread = 16;
// A second round of the draw costs a block about as much as hashing this many tokens.
constexpr int32_t kTokensForSecondRound = 2048;

// A verification hands each SM this many warps before they stop sharing tiles, and this many blocks
// before a warp takes several.
constexpr uint32_t kResidualWarpsPerSm = 48, kResidualBlocksPerSm = 72;

}  // namespace jax_sample::cuda::tuning
