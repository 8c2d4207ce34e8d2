// Compiled with JAX_SAMPLE_LOOPS set to the name of the table that it defines.
#include "cpu/loops.h"

#include "cpu/row_group_loops.h"
#include "cpu/vectors.h"
#include "cpu/weight_loops.h"

namespace jax_sample::cpu {
namespace {

template <class Logit>
void forbid(const Logit* tile, int32_t size, const uint32_t* words, Logit* out) {
  using Integer = Signed<Logit>;
  constexpr int kCount = sizeof(Logit) == 2 && kLanes > 8 ? 16 : kVectorBytes / sizeof(Logit);
  using V = Vector<Integer, kCount>;
  V lane_bit = {};
  for (int lane = 0; lane < kCount; ++lane) lane_bit[lane] = Integer(1u << lane);
  const V forbidden = V{} + Integer(kInfinityBits<Logit> | ~kMagnitudeBits<Logit>);
  for (uint32_t at = 0; at < uint32_t(size); at += kCount) {
    const Integer word = words[at / 32] >> at % 32;
    const V allowed = lane_bit & word;
    store(out + at, allowed == 0 ? forbidden : load<V>(tile + at));
  }
}

template <class Logit>
void transform(const Logit* tile, int32_t size, OptionalSoftCap cap, float least, float* out) {
  if (cap.is_uncapped()) {
    for (int32_t at = 0; at < size; at += kLanes) store(out + at, load_floats(tile + at));
    return;
  }
  for (int32_t at = 0; at < size; at += kLanes) {
    const Floats stored = load_floats(tile + at);
    const bool is_needed = lane_bits(~(stored < least));
    store(out + at, is_needed ? cap.soft_cap.apply<Floats, Vector<double, kLanes>>(stored)
                              : Floats{} - kInfinity);
  }
}

template <class Logit>
ValueOf<Logit> maximum(const Logit* tile, int32_t size) {
  using V = Vector<Signed<Logit>>;
  V magnitude = {}, greatest = V{} + ~kInfinityBits<Logit>;
  for (int32_t at = 0; at < size; at += kVectorBytes / sizeof(Logit)) {
    const V bits = load<V>(tile + at);
    magnitude = max(magnitude, bits & kMagnitudeBits<Logit>);
    greatest = max(greatest, flip_negatives<Logit>(bits));
  }
  if (lane_bits(magnitude > kInfinityBits<Logit>)) return kNaN;
  return widen(logit_of<Logit>(reduce_lanes(greatest, [](auto a, auto b) { return max(a, b); })));
}

template <class Logit>
bool update_maxima(const Logit* tile, int32_t size, Signed<Logit>* maxima) {
  using V = Vector<Signed<Logit>>;
  V magnitude = {};
  for (int32_t at = 0; at < size; at += kVectorBytes / sizeof(Logit)) {
    const V bits = load<V>(tile + at);
    magnitude = max(magnitude, bits & kMagnitudeBits<Logit>);
    store(maxima + at, max(load<V>(maxima + at), flip_negatives<Logit>(bits)));
  }
  return lane_bits(magnitude > kInfinityBits<Logit>);
}

template <class Logit>
Signed<Logit> greatest(const Signed<Logit>* maxima, int32_t size) {
  Signed<Logit> found = maxima[0];
  for (int32_t at = 0; at < size; ++at) found = max(found, maxima[at]);
  return found;
}

// For each byte, the positions of its set bits and their number.
struct BitPositions {
  uint16_t of[256][8] = {};
  uint8_t count[256] = {};

  constexpr BitPositions() {
    for (int byte = 0; byte < 256; ++byte) {
      for (int bit = 0; bit < 8; ++bit) {
        if (byte >> bit & 1) of[byte][count[byte]++] = bit;
      }
    }
  }
};
constexpr BitPositions kBitPositions;

template <class Logit>
int32_t collect(const Logit* tile, int32_t size, Signed<Logit> threshold, uint16_t* offsets) {
  using V = Vector<Signed<Logit>>;
  int32_t count = 0;
  for (int32_t at = 0; at < size; at += kTileStep) {
    uint64_t below = 0;
#pragma GCC unroll 16
    for (int lane = 0; lane < kTileStep; lane += kVectorBytes / sizeof(Logit)) {
      below |= lane_bits(flip_negatives<Logit>(load<V>(tile + at + lane)) < threshold) << lane;
    }
    const uint64_t reached = ~below;
    if (!reached) continue;
    // No branch per token: which ones survive is unpredictable.
#pragma GCC unroll 8
    for (int lane = 0; lane < kTileStep; lane += 8) {
      const uint8_t byte = reached >> lane;
      const uint16_t first = at + lane;
      store(offsets + count, load<Vector<uint16_t, 8>>(kBitPositions.of[byte]) + first);
      count += kBitPositions.count[byte];
    }
  }
  return count;
}

template <class Logit>
int32_t filter_by_noise(const Logit* tile, uint32_t first, uint16_t* offsets, int32_t count,
                        const Draw& shared, float score) {
  const Draw draw = shared;
  const uint64_t counter = draw.noise.first_counter + first;
  memset(offsets + count, 0, kSpare * sizeof *offsets);

  // These are three plain loops, so that each keeps its constants in registers, and its iterations
  // overlap.
  Logit logits[kTile + kSpare];
  for (int32_t at = 0; at < count + kLanes; ++at) logits[at] = tile[offsets[at]];

  uint32_t bits[kTile + kSpare];
  for (int32_t at = 0; at < count; at += kLanes) {
    const Words lo = load_words(offsets + at) + uint32_t(counter);
    const Words hi = uint32_t(counter >> 32) - Words(lo < uint32_t(counter));
    store(bits + at, draw.noise.bits_at(hi, lo));
  }

  int32_t passed = 0;
  for (int32_t at = 0; at < count; at += kLanes) {
    const Ints steps = Ints(draw.noise.uniform_steps(load<Words>(bits + at)));
    const Floats u = __builtin_convertvector(steps, Floats) * draw.noise.uniform_step();
    const Floats tail = draw.noise.tail(u);
    const Floats tail_bits = __builtin_convertvector(Ints(tail), Floats);
    uint64_t lanes = lane_bits(draw.may_reach(score, load_floats(logits + at), tail_bits));
    for (; lanes; lanes &= lanes - 1) {
      const int32_t position = at + __builtin_ctzll(lanes);
      if (position < count) offsets[passed++] = offsets[position];
    }
  }
  return passed;
}

template <class Logit>
constexpr TypedLoops<Logit> typed_loops() {
  TypedLoops<Logit> loops = {forbid<Logit>, maximum<Logit>, update_maxima<Logit>, greatest<Logit>,
                             collect<Logit>};
  if constexpr (!std::is_same_v<Logit, double>) {
    loops.transform = transform<Logit>;
    loops.sum = sum<Logit>, loops.sum_all = sum_all<Logit>, loops.count = count<Logit>;
    loops.find_weight = find_weight<Logit>;
    loops.filter_by_noise = filter_by_noise<Logit>;
  }
  return loops;
}

}  // namespace

extern const Loops JAX_SAMPLE_LOOPS;
const Loops JAX_SAMPLE_LOOPS = {typed_loops<Float16>(),
                                typed_loops<BFloat16>(),
                                typed_loops<float>(),
                                typed_loops<double>(),
                                find_maxima,
                                sum_rows,
                                weigh_rows,
                                rank_rows,
                                log_totals,
                                draw_rows};

}  // namespace jax_sample::cpu
