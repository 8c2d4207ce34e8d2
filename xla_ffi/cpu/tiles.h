// A row as tiles for the vector loops: transformed, masked, edited, and padded with -inf.
#pragma once

#include <algorithm>
#include <functional>

#include "core/logit_source.h"
#include "cpu/loops.h"

namespace jax_sample::cpu {

template <class Source>
class Tiles {
 public:
  using Stored = typename Source::Stored;
  // The type of a tile's entries. The loops compare plain logits as they are stored.
  using Logit = std::conditional_t<Source::kPlain, Stored, float>;
  using Value = typename Source::Value;

  Tiles(Source logits, const Loops& loops) : logits_(logits), loops_(loops), stored_loops_(loops) {}

  // Calls visit(tile, first token, padded size) for each tile from token `begin` up to `end`.
  template <class Visit>
  void for_each(Visit visit, int64_t begin = 0, int64_t end = kLastIndex) {
    for_each_with({}, visit, begin, end);
  }

  // The same, but a token whose value is under `least` may be -inf in its tile.
  template <class Visit>
  void for_each_reaching(Value least, Visit visit) {
    for_each_with({true, spares_cap() ? least_stored(least) : -kInfinity}, visit);
  }

  // NaN if any logit is.
  Value maximum() {
    Value found = -kInfinity;
    for_each_with({!maxima_are_stored()}, [&](const Logit* tile, int32_t, int32_t size) {
      const Value own = loops_.maximum(tile, size);
      if (own > found || own != own) found = own;
    });
    return value_of_maximum(found);
  }

  // The same, from a slower pass that also records the maxima that `bound_for_count` needs.
  Value maximum_of_groups() {
    groups_ = pad(std::min(logits_.size, kTile));
    std::fill_n(maxima_, groups_, kMinusInfinity);
    bool has_nan = false;
    for_each_with({!maxima_are_stored()}, [&](const Logit* tile, int32_t, int32_t size) {
      has_nan |= loops_.update_maxima(tile, size, maxima_);
    });
    if (has_nan) return kNaN;
    return value_of_maximum(widen(logit_of<Logit>(loops_.greatest(maxima_, groups_))));
  }

  // A value that at least `count` tokens reach: that of group maximum number `count`. Groups
  // interleave token by token, because frequent tokens cluster at low indices.
  Value bound_for_count(int32_t count) const {
    if (count > groups_) return -kInfinity;
    Signed<Logit> merged[kTile];
    int32_t groups = groups_;
    std::copy_n(maxima_, groups, merged);
    for (; groups % 2 == 0 && groups >= 4 * count; groups /= 2) {
      for (int32_t at = 0; at < groups / 2; ++at)
        merged[at] = std::max(merged[at], merged[groups / 2 + at]);
    }
    std::nth_element(merged, merged + count - 1, merged + groups, std::greater<>());
    return value_of_maximum(widen(logit_of<Logit>(merged[count - 1])));
  }

  int32_t groups_reaching(Value value) const {
    if (maxima_are_stored()) value = least_stored(value);
    return std::count_if(
        maxima_, maxima_ + groups_,
        [threshold = threshold_of(value)](auto maximum) { return maximum >= threshold; });
  }

  // A threshold for `collect` that lets every logit of `value` or more through.
  static Signed<Logit> threshold_of(Value value) {
    // -0 is 0, and so are subnormal numbers on a thread that flushes them.
    if (std::abs(value) < FLT_MIN) value = -FLT_MIN;
    if constexpr (sizeof(Logit) == sizeof(Value)) {
      return flip_negatives<Logit>(bit_cast<Signed<Logit>>(value));
    } else {
      int32_t low = kMinusInfinity, high = kInfinityBits<Logit>;
      while (low < high) {
        const int32_t middle = (low + high) >> 1;
        const bool below = widen(logit_of<Logit>(middle)) < value;
        low = below ? middle + 1 : low;
        high = below ? high : middle;
      }
      return low;
    }
  }

  // One that lets every logit above the value of this key through.
  static Signed<Logit> threshold_above(typename Order<Value>::Bits key) {
    if (key == Order<Value>::bits(0)) return 1;
    return threshold_of(
        Order<Value>::value_of_bits(std::min(key + 1, Order<Value>::bits(kInfinity))));
  }

 private:
  static constexpr Signed<Logit> kMinusInfinity = ~kInfinityBits<Logit>;

  static int32_t pad(int32_t size) { return (size + kTileStep - 1) / kTileStep * kTileStep; }

  // On a CPU a soft cap costs several times what the rest of a pass does. It never decreases, so a
  // pass can find maxima among the stored logits, and need not cap those under its threshold.
  struct Capping {
    bool is_on = true;
    float least_stored = -kInfinity;
  };

  // Finding a threshold's stored logit takes about as long as capping half a tile.
  bool spares_cap() const { return !logits_.transform.is_uncapped() && logits_.size > kTile; }

  // An edit's value has been capped already, and cannot be compared with stored logits.
  bool maxima_are_stored() const {
    if constexpr (Source::kEdited) return spares_cap() && !logits_.edits.count;
    return false;
  }

  Value value_of_maximum(Value maximum) const {
    return maxima_are_stored() ? logits_.transform(maximum) : maximum;
  }

  float least_stored(Value value) const {
    if constexpr (Source::kEdited) return logits_.transform.soft_cap.stored_range(value).least;
    return -kInfinity;
  }

  template <class Visit>
  void for_each_with(Capping capping, Visit visit, int64_t begin = 0, int64_t end = kLastIndex) {
    [[maybe_unused]] const Edit *edit = nullptr, *last_edit = nullptr;
    if constexpr (Source::kEdited) {
      if (logits_.edits.count) {
        last_edit = logits_.edits.list() + logits_.edits.count;
        edit = std::partition_point(logits_.edits.list(), last_edit,
                                    [&](const Edit& edit) { return edit.token < begin; });
      }
    }
    for (int64_t first = begin; first < std::min<int64_t>(end, logits_.size); first += kTile) {
      const int32_t size = std::min<int64_t>(logits_.size - first, kTile), padded = pad(size);
      const Logit* tile = load(logits_.data + first, size, capping);
      if (logits_.mask.present()) {
        uint32_t words[kTile / 32];
        for (int32_t at = 0; at < padded / 32; ++at) words[at] = logits_.mask.word(first / 32 + at);
        loops_.forbid(tile, padded, words, copy_);
        tile = copy_;
      }
      if constexpr (Source::kEdited) {
        for (; edit != last_edit && edit->token < first + size; ++edit) {
          copy_[edit->token - first] = edit->value;
        }
      }
      visit(tile, int32_t(first), padded);
    }
  }

  const Logit* load(const Stored* stored, int32_t size, Capping capping) {
    if (size < pad(size)) {
      const Stored padding = logit_of<Stored>(~kInfinityBits<Stored>);
      std::fill(std::copy_n(stored, size, padded_), padded_ + pad(size), padding);
      stored = padded_;
    }
    if constexpr (Source::kPlain) {
      return stored;
    } else {
      const OptionalSoftCap cap = capping.is_on ? logits_.transform : OptionalSoftCap{};
      stored_loops_.transform(stored, pad(size), cap, capping.least_stored, copy_);
      return copy_;
    }
  }

  const Source logits_;
  const TypedLoops<Logit>& loops_;
  const TypedLoops<Stored>& stored_loops_;
  int32_t groups_ = 0;
  alignas(64) Stored padded_[kTile];
  alignas(64) Logit copy_[kTile];
  alignas(64) Signed<Logit> maxima_[kTile];
};

}  // namespace jax_sample::cpu
