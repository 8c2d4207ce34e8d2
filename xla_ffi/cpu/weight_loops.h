// The vector loops that weigh a tile's tokens. Only loops.cc may include this.
#pragma once

#include "cpu/loops.h"
#include "cpu/weight_sum.h"

namespace jax_sample::cpu {
namespace {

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
  return sum_lanes(counts);
}

template <class Logit>
uint32_t count(const Logit* tile, int32_t size, float value, int32_t last) {
  return for_each_kept(tile, size, value, last, [](int32_t, Floats, Ints) {});
}

// A tile's weights, before they are rounded. Each step is a loop of its own, because short loops
// keep their constants in registers, and let the CPU overlap more of their iterations.
class TileWeights {
 public:
  // Weighs the tokens that for_each_kept keeps, and returns their number. The others weigh 0.
  template <class Logit>
  JAX_SAMPLE_INLINE uint32_t weigh_kept(const Logit* tile, int32_t size, float value, int32_t last,
                                        const Scale<float> scale) {
    const uint32_t count =
        for_each_kept(tile, size, value, last, [&](int32_t at, Floats logits, Ints kept) {
          const Floats exponent = at_least(scale.log2_weight(logits), kLeastExponent);
          store(exponents_ + at, kept ? exponent : kLeastExponent);
        });
    exponentiate(tile, size, scale.unit);
    return count;
  }

  // Weighs every token. The row's maximum must be finite, so that no exponent is NaN.
  template <class Logit>
  JAX_SAMPLE_INLINE void weigh_all(const Logit* tile, int32_t size, const Scale<float> scale) {
    const float shrunk_maximum = scale.maximum * scale.shrink;
    for (int32_t at = 0; at < size; at += kLanes) {
      const Floats gap = load_floats(tile + at) * scale.shrink - shrunk_maximum;
      store(exponents_ + at, at_least(gap * scale.rate, kLeastExponent));
    }
    exponentiate(tile, size, scale.unit);
  }

  JAX_SAMPLE_INLINE Weight at(int32_t offset) const { return round_weight(weights_[offset]); }

  JAX_SAMPLE_INLINE Weight total(int32_t begin, int32_t end) const {
    return sum_terms(begin, end, [&](int32_t at) { return load<Floats>(weights_ + at); });
  }

  JAX_SAMPLE_INLINE Weight surprisal(int32_t size) const {
    return sum_terms(0, size, [&](int32_t at) {
      return load<Floats>(weights_ + at) * -load<Floats>(exponents_ + at);
    });
  }

 private:
  template <class Logit>
  JAX_SAMPLE_INLINE void exponentiate(const Logit* tile, int32_t size, float unit) {
    // This loop leaves the memory idle, so it fetches what follows: the next tile or the next row.
    const uintptr_t following = reinterpret_cast<uintptr_t>(tile + size);
    for (int32_t at = 0; at < size; at += kLanes) {
      __builtin_prefetch(reinterpret_cast<const void*>(following + at * sizeof(Logit)));
      store(weights_ + at, exp2_series<Floats, Words>(load<Floats>(exponents_ + at), unit));
    }
  }

  // Sums term(offset), which is a vector of weights.
  template <class Term>
  static JAX_SAMPLE_INLINE Weight sum_terms(int32_t begin, int32_t end, Term term) {
    constexpr int32_t kStretch = WeightSum::kMostTerms * kLanes;
    Weight total = 0;
    for (int32_t first = begin; first < end; first += kStretch) {
      WeightSum stretch;
      for (int32_t at = first; at < min(first + kStretch, end); at += kLanes) stretch.add(term(at));
      total += stretch.total();
    }
    return total;
  }

  alignas(kVectorBytes) float exponents_[kTile], weights_[kTile];
};

template <class Logit>
SoftmaxSums sum(const Logit* tile, int32_t size, float value, int32_t last,
                const Scale<float>& scale, bool with_surprisal) {
  TileWeights weights;
  const uint32_t count = weights.weigh_kept(tile, size, value, last, scale);
  return {weights.total(0, size), with_surprisal ? weights.surprisal(size) : 0, count};
}

template <class Logit>
SoftmaxSums sum_all(const Logit* tile, int32_t size, const Scale<float>& scale,
                    bool with_surprisal) {
  if (!(scale.maximum < kInfinity)) return sum(tile, size, kInfinity, size, scale, with_surprisal);
  TileWeights weights;
  weights.weigh_all(tile, size, scale);
  return {weights.total(0, size), with_surprisal ? weights.surprisal(size) : 0};
}

template <class Logit>
int32_t find_weight(const Logit* tile, int32_t size, float value, int32_t last,
                    const Scale<float>& scale, Weight& target) {
  TileWeights weights;
  weights.weigh_kept(tile, size, value, last, scale);
  for (int32_t at = 0; at < size; at += kTileStep) {
    const Weight step = weights.total(at, at + kTileStep);
    if (target < step) {
      for (; target >= weights.at(at); ++at) target -= weights.at(at);
      return at;
    }
    target -= step;
  }
  return -1;
}

}  // namespace
}  // namespace jax_sample::cpu
