// The pipeline's own kernels, which run between CUB's.
#pragma once

#include "core/rule.h"
#include "cuda/sort/rows.cuh"

namespace jax_sample::cuda {

// Whole rows that are sorted together.
struct Chunk {
  uint32_t first_row, rows, tokens;
};

JAX_SAMPLE_INLINE uint32_t grid_thread() { return blockIdx.x * blockDim.x + threadIdx.x; }

template <class Value>
JAX_SAMPLE_INLINE Value logit_in(const Problem& problem, Chunk chunk, uint32_t index) {
  return AnyLogits<Value>{problem, chunk.first_row + index / problem.vocab.size}.at(
      index % problem.vocab.size);
}

// Keys whose stable descending sort keeps the rows in order and ranks each: the row's number from
// the end, above 32 bits of the logit's key. A float64 key takes two sorts, its lower half first.
template <class Value>
__global__ void fill_keys(const __grid_constant__ Problem problem, Chunk chunk, int half,
                          uint64_t* keys, uint32_t* indices) {
  const uint32_t at = grid_thread();
  if (at >= chunk.tokens) return;
  if (half == 0) indices[at] = at;
  const uint32_t index = indices[at];
  const uint64_t key = Order<Value>::bits_or_nan(logit_in<Value>(problem, chunk, index));
  keys[at] =
      uint64_t(chunk.rows - 1 - index / problem.vocab.size) << 32 | uint32_t(key >> 32 * half);
}

template <class Value>
__global__ void weigh(const __grid_constant__ Problem problem, Chunk chunk, const uint32_t* indices,
                      Weight* weights) {
  const uint32_t at = grid_thread();
  if (at >= chunk.tokens) return;
  const uint32_t row = at / problem.vocab.size;
  const Value maximum = logit_in<Value>(problem, chunk, indices[row * problem.vocab.size]);
  const float temperature = filter_temperature(problem, problem.settings_of(chunk.first_row + row));
  const Scale<Value> scale(maximum, temperature, problem.vocab.weight_unit);
  weights[at] = scale.weight(logit_in<Value>(problem, chunk, indices[at]));
}

// One block a row.
template <class Value, Task kTask>
__global__ void __launch_bounds__(kMaxBlockThreads)
    pick(const __grid_constant__ Problem problem, Chunk chunk, const uint32_t* indices,
         const Weight* running_weights) {
  __shared__ ReduceStorage storage;
  Block block(storage);
  const uint32_t number = chunk.first_row + blockIdx.x, first = blockIdx.x * problem.vocab.size;
  const Weight before = first ? running_weights[first - 1] : 0;
  const Settings settings = problem.settings_of(number);
  WholeSortedRow<Value> row({{problem, number},
                             indices + first,
                             running_weights + first,
                             first,
                             before,
                             problem.vocab.size},
                            block, filter_temperature(problem, settings));
  Rule<kTask, decltype(row)>::apply(problem, number, row, settings);
}

// ArgMax's input. It compares keys, so that it finds a NaN and takes -0 for +0.
template <class Value>
struct KeyOfLogit {
  Problem problem;
  Chunk chunk;

  JAX_SAMPLE_INLINE typename Order<Value>::Bits operator()(int32_t index) const {
    return Order<Value>::bits_or_nan(logit_in<Value>(problem, chunk, index));
  }
};

template <class Value>
using Winner = cub::KeyValuePair<int, typename Order<Value>::Bits>;

template <class Value>
__global__ void pick_greedy(const __grid_constant__ Problem problem, Chunk chunk,
                            const Winner<Value>* winners) {
  const uint32_t at = grid_thread();
  if (at >= chunk.rows) return;
  const uint32_t number = chunk.first_row + at;
  const Value maximum = Order<Value>::value_of_bits(winners[at].value);
  problem.token.set(number, is_valid(problem.settings_of(number), maximum) ? winners[at].key : -1);
}

}  // namespace jax_sample::cuda
