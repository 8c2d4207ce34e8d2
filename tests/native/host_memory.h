#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

namespace jax_sample::test {

// Each buffer is an allocation of its exact size, so that a sanitizer sees any overrun.
class HostMemory {
 public:
  void* allocate(size_t bytes) { return blocks_.emplace_back(new char[bytes]).get(); }

  template <class T>
  T* copy(const std::vector<T>& values) {
    T* block = static_cast<T*>(allocate(values.size() * sizeof(T)));
    std::copy(values.begin(), values.end(), block);
    return block;
  }

  std::vector<uint32_t> take(void* block, size_t count) {
    std::vector<uint32_t> words(count);
    memcpy(words.data(), block, 4 * count);
    memset(block, 0x5a, 4 * count);
    return words;
  }

 private:
  std::vector<std::unique_ptr<char[]>> blocks_;
};

}  // namespace jax_sample::test
