// The group of threads that shares a row, as core/ knows it. On a CPU that is one thread.
#pragma once

#include <algorithm>
#include <cstdint>

namespace jax_sample::cpu {

struct OneThread {
  struct RunningSum {
    uint32_t through_mine, total;
  };

  uint32_t lane() const { return 0; }
  uint32_t lanes() const { return 1; }
  void sync() const {}
  uint32_t count(bool flag) const { return flag; }
  RunningSum running_sum(uint32_t value) const { return {value, value}; }

  template <class Op, class T>
  T reduce(T value) const {
    return value;
  }

  void or_with(uint32_t* word, uint32_t bits) const { *word |= bits; }
  void max_with(uint32_t* word, uint32_t value) const { *word = std::max(*word, value); }

  template <class T>
  void add(T* sum, T term) const {
    *sum += term;
  }
};

}  // namespace jax_sample::cpu
