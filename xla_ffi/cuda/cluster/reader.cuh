// Loading: which thread reads which tokens of a row, and what it remembers of them.
//
// The aligned middle of the row is dealt to the cluster's threads packet by packet. The few tokens
// before and after it, its edges, are loaded singly, so that no load ever leaves the row. Edited
// tokens are left out of both, and are dealt to the threads singly from their list.
#pragma once

#include "core/order.h"
#include "cuda/cluster/cluster.cuh"
#include "cuda/cluster/shared_memory.h"
#include "cuda/common/either_half.h"
#include "cuda/common/packet.cuh"

namespace jax_sample::cuda {

// Some of the tokens of one thread's load, a bit for each.
struct Marked {
  uint32_t bits, first_token;
};

template <class Source>
class Reader {
 public:
  using Logit = typename Source::Stored;
  using Value = typename Source::Value;
  static constexpr int kTokens = Packet<Logit>::kTokens;

  struct Load {
    Packet<Logit> packets[kPacketsPerLoad];
    int32_t to_end;  // packets from the first one to the row's end; any past it hold nothing
    uint32_t gap;

    JAX_SAMPLE_INLINE bool has(int at) const { return int32_t(at * gap) < to_end; }

    // Returns the first packet, and moves the others up, because a loop cannot index registers.
    JAX_SAMPLE_INLINE Packet<Logit> take() {
      const Packet<Logit> first = packets[0];
      packets[0] = packets[1], packets[1] = packets[2], packets[2] = packets[3];
      return first;
    }

    // The stored maximum of the packets from number `kFirst` on, or NaN.
    template <int kFirst = 0>
    JAX_SAMPLE_INLINE Value max() const {
      Packet<Logit> highest = packets[kFirst];
#pragma unroll
      for (int at = kFirst + 1; at < kPacketsPerLoad; ++at) {
        if (has(at)) highest.max_with(packets[at]);
      }
      return has(kFirst) ? highest.max() : -kInfinity;
    }
  };

  JAX_SAMPLE_INLINE explicit Reader(Source logits) : logits_(logits) {
    logits_.data = opaque(logits.data), logits_.mask.words = opaque(logits.mask.words);
    const uint32_t misaligned = -reinterpret_cast<uintptr_t>(logits.data) % 16 / sizeof(Logit);
    head_ = min<uint32_t>(misaligned, logits.size);
    middle_ = reinterpret_cast<const Packet<Logit>*>(opaque(logits.data + head_));
    packets_ = (logits.size - head_) / kTokens;
    // A cluster has a power of two of threads.
    loads_ = (packets_ + stride() - 1) >> (31 - __clz(stride()));
    section_loads_ = (loads_ + kSectionsPerThread - 1) / kSectionsPerThread;
  }

  // A copy that the compiler cannot relate to this one. It would otherwise share what the passes
  // derive from these, and hold all that in registers, or spill it, from first pass to last.
  JAX_SAMPLE_INLINE Reader for_a_pass() const {
    Reader copy = *this;
    copy.lane_ = opaque(lane_), copy.lanes_ = opaque(lanes_);
    copy.head_ = opaque(head_), copy.packets_ = opaque(packets_);
    copy.logits_.mask.word_count = opaque(logits_.mask.word_count);
    if constexpr (Source::kEdited) {
      Edits& edits = copy.logits_.edits;
      edits.record = opaque(edits.record), edits.count = opaque(edits.count);
      edits.layout = EditLayout(opaque(logits_.size));
    }
    return copy;
  }

  JAX_SAMPLE_INLINE const Source& source() const { return logits_; }
  JAX_SAMPLE_INLINE uint32_t lane() const { return lane_; }
  JAX_SAMPLE_INLINE int32_t size() const { return logits_.size; }
  JAX_SAMPLE_INLINE uint32_t packets() const { return packets_; }
  JAX_SAMPLE_INLINE uint32_t loads() const { return loads_; }
  JAX_SAMPLE_INLINE uint32_t section_loads() const { return section_loads_; }
  JAX_SAMPLE_INLINE Value at(uint32_t token) const { return logits_.at(token); }

  JAX_SAMPLE_INLINE Value transform(Value stored) const { return logits_.transform(stored); }

  // See packet_threshold.
  JAX_SAMPLE_INLINE auto threshold(Value least) const { return packet_threshold(logits_, least); }

  // A load is kPacketsPerLoad packets of one thread, `lanes_` apart, and is named by the first.
  JAX_SAMPLE_INLINE uint32_t first_packet(uint32_t load) const { return load * stride() + lane_; }

  JAX_SAMPLE_INLINE uint32_t first_token(uint32_t packet) const { return head_ + packet * kTokens; }

  JAX_SAMPLE_INLINE uint32_t token_of(uint32_t first_token, uint32_t mark) const {
    return first_token + mark + mark / kTokens * ((lanes_ - 1) * kTokens);
  }

  // The last place, at or before `token`, that is not inside a packet.
  JAX_SAMPLE_INLINE uint32_t packet_start(uint32_t token) const {
    return token < head_ ? token : token - (token - head_) % kTokens;
  }

  JAX_SAMPLE_INLINE Marked edge() const {
    Marked edge = {lane_ < size() - packets_ * kTokens,
                   lane_ + (lane_ < head_ ? 0 : packets_ * kTokens)};
    if constexpr (Source::kEdited) edge.bits = edge.bits && !logits_.edits.has(edge.first_token);
    return edge;
  }

  // The list of edits is dealt out in rounds, in which each thread gets at most one.
  JAX_SAMPLE_INLINE bool has_edits_in(uint32_t round) const {
    if constexpr (Source::kEdited) return round * lanes_ < logits_.edits.count;
    return false;
  }

  // This thread's edited token in a round, which is marked if its value is `least` or more.
  JAX_SAMPLE_INLINE Marked edit_in(uint32_t round, Value least) const {
    if constexpr (Source::kEdited) {
      if (const uint32_t at = round * lanes_ + lane_; at < logits_.edits.count) {
        const Edit edit = logits_.edits.list()[at];
        return {edit.value >= least, uint32_t(edit.token)};
      }
    }
    return {};
  }

  // Calls visit(value, token) for all of this thread's edits.
  template <class Visit>
  JAX_SAMPLE_INLINE void for_each_edit(Visit visit) const {
    if constexpr (Source::kEdited) {
#pragma unroll 1
      for (uint32_t at = lane_; at < logits_.edits.count; at += lanes_) {
        const Edit edit = logits_.edits.list()[at];
        visit(edit.value, edit.token);
      }
    }
  }

  // Raises a maximum to this thread's tokens that are not in its packets.
  JAX_SAMPLE_INLINE Value with_single_tokens(Value maximum) const {
    for_each_edit([&](Value logit, uint32_t) { maximum = max_or_nan(maximum, logit); });
    if (!edge().bits) return maximum;
    const uint32_t token = edge().first_token;
    if constexpr (kMayBeFloat16<Source>) {
      if (logits_.transform.is_float16 && logits_.data[token].bits == EitherHalf::kForbidden &&
          logits_.mask.allows(token))
        return __int_as_float(INT32_MAX);
    }
    return max_or_nan(maximum, at(token));
  }

  // The marks of a load's tokens that lie in the row.
  JAX_SAMPLE_INLINE uint32_t present(uint32_t first) const {
    uint32_t marks = 0;
#pragma unroll
    for (int at = 0; at < kPacketsPerLoad; ++at) {
      if (int32_t(at * lanes_) < int32_t(packets_ - first)) marks |= kPacketMarks << at * kTokens;
    }
    return marks;
  }

  // The marks of a load's tokens that the bitmask allows.
  JAX_SAMPLE_INLINE uint32_t allowed(uint32_t first) const {
    return logits_.mask.present() ? marks_in(logits_.mask, first) : ~0u;
  }

  // Those of `marks` that are not edited.
  JAX_SAMPLE_INLINE uint32_t unedited(uint32_t first, uint32_t marks) const {
    if constexpr (Source::kEdited) {
      if (marks && logits_.edits.count) return marks & ~marks_in(logits_.edits.bits(), first);
    }
    return marks;
  }

  JAX_SAMPLE_INLINE Load fetch_unmasked(uint32_t first) const {
    Load loaded;
    loaded.to_end = packets_ - first, loaded.gap = lanes_;
#pragma unroll
    for (int at = 0; at < kPacketsPerLoad; ++at) {
      loaded.packets[at] =
          loaded.has(at) ? load_packet(middle(first + at * lanes_)) : Packet<Logit>{};
    }
    return loaded;
  }

  JAX_SAMPLE_INLINE Load fetch(uint32_t first) const {
    Load loaded = fetch_unmasked(first);
    if constexpr (kMayBeFloat16<Source>) {
      if (logits_.transform.is_float16) {
#pragma unroll
        for (Packet<Logit>& packet : loaded.packets) packet.unify_float16_nans();
      }
    }
    if (logits_.mask.present()) {
      for_each_mask(logits_.mask, first,
                    [&](int at, uint32_t bits) { loaded.packets[at].keep(bits); });
    }
    if constexpr (Source::kEdited) {
      if (logits_.edits.count) {
        for_each_mask(logits_.edits.bits(), first,
                      [&](int at, uint32_t bits) { loaded.packets[at].keep(~bits); });
      }
    }
    return loaded;
  }

  // Prefetches this thread's first load and its edge.
  JAX_SAMPLE_INLINE void prefetch() const {
#pragma unroll
    for (uint32_t at = 0, packet = lane_; at < kPacketsPerLoad; ++at, packet += lanes_) {
      if (packet < packets_) prefetch_to_l1(middle_ + packet);
    }
    if (edge().bits) prefetch_to_l1(logits_.data + edge().first_token);
  }

  // The first pass. It returns this thread's maximum, or NaN, and stores that of each of its
  // sections.
  JAX_SAMPLE_INLINE Value scan_maxima() {
    Value thread_max = -kInfinity;
    for (uint32_t section = 0, load = 0; load < loads_; ++section) {
      Value section_max = -kInfinity;
#pragma unroll 1
      for (const uint32_t end = min(load + section_loads_, loads_); load < end; ++load) {
        section_max = max_or_nan(section_max, fetch(first_packet(load)).max());
      }
      store_section_max(section, section_max);
      thread_max = max_or_nan(thread_max, section_max);
    }
    return with_single_tokens(transform(thread_max));
  }

  // `maximum` is a stored value.
  JAX_SAMPLE_INLINE void store_section_max(uint32_t section, Value maximum) {
    section_max(section) = coarse_bits(maximum);
  }

  // Calls visit(value) for each of this thread's sections, with a value that it is sure to reach.
  // That does not hold for float64, which may have been rounded up.
  template <class Visit>
  JAX_SAMPLE_INLINE void for_each_section(Visit visit) const {
#pragma unroll 1
    for (uint32_t section = 0; section * section_loads_ < loads_; ++section) {
      // Rounding down has turned -inf into a NaN.
      visit(transform(fmaxf(Order<float>::value_of_bits(section_max(section) << 16), -kInfinity)));
    }
  }

  // A bit for each of this thread's sections that may hold a stored `least` or more.
  JAX_SAMPLE_INLINE uint32_t sections_reaching(Value least) const {
    const uint16_t threshold = coarse_bits(least);
    uint32_t sections = 0;
#pragma unroll 1
    for (uint32_t section = 0; section * section_loads_ < loads_; ++section) {
      sections |= uint32_t(section_max(section) >= threshold) << section;
    }
    return sections;
  }

  // Calls visit(logits, first token) on all of the row, with an array of a few tokens at a time. It
  // goes backwards, because what the first pass read last is the likeliest to be cached still.
  // `kUnrolled` saves a few instructions a token, and makes four times the code.
  template <bool kUnrolled = false, class Visit>
  JAX_SAMPLE_INLINE void for_each_packet(Visit visit) const {
    constexpr int kRun = kTokens < 4 ? kTokens : 4;
    const auto visit_one = [&](Value logit, uint32_t token) {
      const Value logits[] = {logit};
      visit(logits, token);
    };
    if (edge().bits) visit_one(at(edge().first_token), edge().first_token);
    for_each_edit(visit_one);
#pragma unroll 1
    for (uint32_t load = loads_; load--;) {
      Load loaded = fetch(first_packet(load));
#pragma unroll(kUnrolled ? kPacketsPerLoad : 1)
      for (int at = 0; at < kPacketsPerLoad && loaded.has(at); ++at) {
        const Packet<Logit> packet = loaded.take();
#pragma unroll
        for (int first = 0; first < kTokens; first += kRun) {
          Value logits[kRun];
#pragma unroll
          for (int token = 0; token < kRun; ++token) logits[token] = packet.value(first + token);
          transform_run(logits);
          visit(logits, first_token(first_packet(load) + at * lanes_) + first);
        }
      }
    }
  }

 private:
  static constexpr uint32_t kPacketMarks = (1u << kTokens) - 1;

  // This asks once for the whole run which steps it needs.
  template <int kRun>
  JAX_SAMPLE_INLINE void transform_run(Value (&logits)[kRun]) const {
    if constexpr (kMayBeFloat16<Source>) {
      if (logits_.transform.is_float16) {
#pragma unroll
        for (Value& logit : logits) logit = logits_.transform.decoded(logit);
      }
    }
    if constexpr (!Source::kPlain) {
      if (!logits_.transform.soft_cap.cap) return;
#pragma unroll
      for (Value& logit : logits) logit = logits_.transform.soft_cap(logit);
    }
  }

  JAX_SAMPLE_INLINE uint32_t stride() const { return kPacketsPerLoad * lanes_; }

  JAX_SAMPLE_INLINE const Logit* middle(uint32_t packet) const {
    return reinterpret_cast<const Logit*>(middle_ + packet);
  }

  static JAX_SAMPLE_INLINE void prefetch_to_l1(const void* address) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
  }

  // Calls visit(packet's number, a word that starts with its bits of the mask) for a load.
  template <class Visit>
  JAX_SAMPLE_INLINE void for_each_mask(const Bitmask& mask, uint32_t first, Visit visit) const {
    // A thread's packets are whole words apart, so they all start at the same bit.
    const uint32_t token = first_token(first), bit = token % 32;
    const uint32_t count = mask.word_count,
                   straddling = bit + kTokens > 32 && count ? count - 1 : 0;
#pragma unroll
    for (int at = 0; at < kPacketsPerLoad; ++at) {
      const uint32_t number = token / 32 + at * (lanes_ * kTokens / 32);
      const uint32_t* word = opaque(mask.words + number);
      const uint32_t low = number < count ? __ldg(word) : 0;
      const uint32_t high = number < straddling ? __ldg(word + 1) : 0;
      visit(at, __funnelshift_r(low, high, bit));
    }
  }

  JAX_SAMPLE_INLINE uint32_t marks_in(const Bitmask& mask, uint32_t first) const {
    uint32_t marks = 0;
    for_each_mask(mask, first,
                  [&](int at, uint32_t bits) { marks |= (bits & kPacketMarks) << at * kTokens; });
    return marks;
  }

  // Rounds monotonically, so comparing two of these never rules out a section wrongly.
  static JAX_SAMPLE_INLINE uint16_t coarse_bits(Value value) {
    return Order<float>::bits(float(value)) >> 16;
  }

  static JAX_SAMPLE_INLINE uint16_t& section_max(uint32_t section) {
    constexpr uint32_t kOffset = SharedLayout<SortKeyOf<Value>>::kSectionMaxima;
    return shared_array<uint16_t>(kOffset)[section * blockDim.x + thread_number()];
  }

  Source logits_;
  uint32_t lane_ = Cluster::lane(), lanes_ = Cluster::lanes();
  const Packet<Logit>* middle_;
  uint32_t head_;           // tokens before the first aligned one
  uint32_t packets_;        // in the row's aligned middle
  uint32_t loads_;          // that each thread makes in a pass
  uint32_t section_loads_;  // that share one section maximum
};

}  // namespace jax_sample::cuda
