// What lets core/ compile unchanged as host code and as CUDA device code.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define JAX_SAMPLE_INLINE __device__ __forceinline__
#define JAX_SAMPLE_ANYWHERE __host__ __device__ __forceinline__
// For a loop that a GPU's thread runs once or twice, where unrolling would only add a division.
#define JAX_SAMPLE_NO_UNROLL _Pragma("unroll 1")
#else
#ifdef JAX_SAMPLE_LOOPS
// cpu/loops.cc is compiled once per instruction set. It must leave no copy of a shared function, or
// the linker could pick an AVX one for the baseline.
#define JAX_SAMPLE_INLINE inline __attribute__((always_inline))
#else
#define JAX_SAMPLE_INLINE inline
#endif
#define JAX_SAMPLE_ANYWHERE JAX_SAMPLE_INLINE
#define JAX_SAMPLE_NO_UNROLL
#endif

namespace jax_sample {

using uint128_t = unsigned __int128;

constexpr float kInfinity = INFINITY;
constexpr float kNaN = NAN;
constexpr float kLog2E = 1.44269504f;

template <class To, class From>
JAX_SAMPLE_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T>
JAX_SAMPLE_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
JAX_SAMPLE_INLINE T max(T a, T b) {
  return a > b ? a : b;
}

JAX_SAMPLE_INLINE int bit_width(uint64_t x) {
#ifdef __CUDACC__
  return 64 - __clzll(x);
#else
  return x ? 64 - __builtin_clzll(x) : 0;
#endif
}

JAX_SAMPLE_INLINE int bit_width(uint128_t x) {
  return x >> 64 ? 64 + bit_width(uint64_t(x >> 64)) : bit_width(uint64_t(x));
}

JAX_SAMPLE_INLINE int count_bits(uint32_t x) {
#ifdef __CUDACC__
  return __popc(x);
#else
  return __builtin_popcount(x);
#endif
}

// The host rounds from double, so that the result does not depend on its C library.
#ifdef __CUDACC__
JAX_SAMPLE_INLINE float accurate_log(float x) { return logf(x); }
JAX_SAMPLE_INLINE float accurate_log1p(float x) { return log1pf(x); }
JAX_SAMPLE_INLINE float accurate_exp(float x) { return expf(x); }
#else
JAX_SAMPLE_INLINE float accurate_log(float x) { return float(log(double(x))); }
JAX_SAMPLE_INLINE float accurate_log1p(float x) { return float(log1p(double(x))); }
JAX_SAMPLE_INLINE float accurate_exp(float x) { return float(exp(double(x))); }
#endif

// The operations that a group of threads reduces with. All values are unsigned integers, so no
// result depends on the order of the reduction.
struct Sum {
  template <class T>
  static JAX_SAMPLE_INLINE T identity() {
    return T{};
  }
  template <class T>
  static JAX_SAMPLE_INLINE T apply(T a, T b) {
    return a + b;
  }
};

struct Max {
  template <class T>
  static JAX_SAMPLE_INLINE T identity() {
    return T{};
  }
  template <class T>
  static JAX_SAMPLE_INLINE T apply(T a, T b) {
    return max(a, b);
  }
};

struct Min {
  template <class T>
  static JAX_SAMPLE_INLINE T identity() {
    return ~T{};
  }
  template <class T>
  static JAX_SAMPLE_INLINE T apply(T a, T b) {
    return min(a, b);
  }
};

}  // namespace jax_sample
