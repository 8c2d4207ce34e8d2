// Compiled with JAX_SAMPLE_LOOPS set to the name of the table that it defines.
#include "cpu/loops.h"

#include "cpu/row_group_loops.h"
#include "cpu/vectors.h"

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
void transform(const Logit* tile, int32_t size, OptionalSoftCap cap, float* out) {
  if (cap.is_identity()) {
    for (int32_t at = 0; at < size; at += kLanes) store(out + at, load_floats(tile + at));
    return;
  }
  for (int32_t at = 0; at < size; at += kLanes) {
    store(out + at, cap.soft_cap.apply<Floats, Vector<double, kLanes>>(load_floats(tile + at)));
  }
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

// Calls visit(offset, logits, flags of the kept ones) for each vector, and returns how many are
// kept: those above `value`, and those equal to it up to offset `last`.
template <class Logit, class Visit>
JAX_SAMPLE_INLINE uint32_t for_each_kept(const Logit* tile, int32_t size, float value, int32_t last,
                                         Visit visit) {
  Ints counts = {};
  const auto visit_range = [&](int32_t begin, int32_t end, auto is_kept) {
    for (int32_t at = begin; at < end; at += kLanes) {
      const Floats logits = load_floats(tile + at);
      const Ints kept = is_kept(logits);
      visit(at, logits, kept);
      counts = kept ? counts + 1 : counts;
    }
  };
  // Only one vector can have ties on both sides of `last`.
  const int32_t split = (min(last, size - 1) + 1) / kLanes * kLanes;
  Ints offset = {};
  for (int lane = 0; lane < kLanes; ++lane) offset[lane] = split + lane;
  visit_range(0, split, [&](Floats x) { return x >= value; });
  visit_range(split, min(split + kLanes, size),
              [&](Floats x) { return (x > value) | ((x == value) & (offset <= last)); });
  visit_range(split + kLanes, size, [&](Floats x) { return x > value; });
  uint32_t count = 0;
  for (int lane = 0; lane < kLanes; ++lane) count += counts[lane];
  return count;
}

template <class Logit>
uint32_t count(const Logit* tile, int32_t size, float value, int32_t last) {
  return for_each_kept(tile, size, value, last, [](int32_t, Floats, Ints) {});
}

// Adds up weights of at most 2^46, each rounded as by round_weight, without leaving 32-bit lanes.
// Adding a large power of two to a float rounds it, and leaves the result in the mantissa. So one
// addition gives a weight's multiples of 2^23, and another gives what is left.
class WeightSum {
 public:
  // With more terms than this, a lane of `high_` could overflow.
  static constexpr int32_t kMostTerms = 256;

  JAX_SAMPLE_INLINE void add(Floats weights) {
    const Floats high = weights + kHighRounder;
    high_ += Words(high), low_ += Words(weights - (high - kHighRounder) + kLowRounder);
    ++terms_;
  }

  JAX_SAMPLE_INLINE Weight total() const {
    const Words high = high_ - terms_ * bit_cast<uint32_t>(kHighRounder);
    const Ints low = Ints(low_ - terms_ * bit_cast<uint32_t>(kLowRounder));
    Weight total = 0;
    for (int lane = 0; lane < kLanes; ++lane) total += (Weight(high[lane]) << 23) + low[lane];
    return total;
  }

 private:
  // What is left of a weight may be negative, so its rounder is midway between two powers of two.
  static constexpr float kHighRounder = 0x1p46f, kLowRounder = 0x1.8p23f;
  Words high_ = {}, low_ = {};
  uint32_t terms_ = 0;
};

// Sums term(offset), which is a vector of weights, over a tile.
template <class Term>
JAX_SAMPLE_INLINE Weight sum_weights(int32_t size, Term term) {
  constexpr int32_t kStretch = WeightSum::kMostTerms * kLanes;
  Weight total = 0;
  for (int32_t first = 0; first < size; first += kStretch) {
    WeightSum stretch;
    for (int32_t at = first; at < min(first + kStretch, size); at += kLanes) stretch.add(term(at));
    total += stretch.total();
  }
  return total;
}

template <class Logit>
SoftmaxSums sum(const Logit* tile, int32_t size, float value, int32_t last,
                const Scale<float>& shared, bool with_surprisal) {
  const Scale<float> scale = shared;
  // Short loops keep their constants in registers, and let the CPU overlap more of their
  // iterations.
  alignas(kVectorBytes) float exponents[kTile], weights[kTile];
  SoftmaxSums sums = {};
  sums.count = for_each_kept(tile, size, value, last, [&](int32_t at, Floats logits, Ints kept) {
    const Floats exponent = scale.log2_weight(logits);
    store(exponents + at, kept & (exponent > kLeastExponent) ? exponent : kLeastExponent);
  });
  for (int32_t at = 0; at < size; at += kLanes) {
    store(weights + at, exp2_series<Floats, Words>(load<Floats>(exponents + at)) * scale.unit);
  }
  sums.total = sum_weights(size, [&](int32_t at) { return load<Floats>(weights + at); });
  if (with_surprisal) {
    sums.surprisal = sum_weights(size, [&](int32_t at) {
      return load<Floats>(weights + at) * -load<Floats>(exponents + at);
    });
  }
  return sums;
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
  if constexpr (std::is_same_v<Logit, double>) {
    return {forbid<Logit>, nullptr, update_maxima<Logit>, greatest<Logit>, collect<Logit>, nullptr,
            nullptr,       nullptr};
  } else {
    return {forbid<Logit>,  transform<Logit>, update_maxima<Logit>, greatest<Logit>,
            collect<Logit>, sum<Logit>,       count<Logit>,         filter_by_noise<Logit>};
  }
}

}  // namespace

extern const Loops JAX_SAMPLE_LOOPS;
const Loops JAX_SAMPLE_LOOPS = {typed_loops<Float16>(),
                                typed_loops<BFloat16>(),
                                typed_loops<float>(),
                                typed_loops<double>(),
                                find_maxima,
                                sum_rows,
                                draw_rows};

}  // namespace jax_sample::cpu
