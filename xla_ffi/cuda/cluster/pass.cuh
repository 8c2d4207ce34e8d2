// One pass over a row, as a function of its own.
//
// The rule asks for most passes at several places, and for the same ones in every task. Called and
// not inlined, each is compiled once for a type of logits, and has all the registers to itself.
#pragma once

#include "cuda/cluster/reader.cuh"

namespace jax_sample::cuda {

struct StaticShared {
  ReduceStorage warps;
  ClusterStorage blocks;
  uint32_t gathered;
};

JAX_SAMPLE_INLINE StaticShared& static_shared() {
  __shared__ StaticShared shared;
  return shared;
}

// The row's logits. Here they take no registers between passes, and none to pass.
template <class Source>
JAX_SAMPLE_INLINE Source& shared_logits() {
  alignas(16) __shared__ unsigned char bytes[sizeof(Source)];
  return *reinterpret_cast<Source*>(bytes);
}

// What a pass works with.
template <class Source>
struct Pass {
  Block& block;
  Cluster& cluster;
  Reader<Source>& reader;
};

template <class Result>
struct PassOutcome {
  Result result;
  uint32_t turns;
};

template <class Source, class Body>
JAX_SAMPLE_INLINE auto run_pass(Block& block, Body body) {
  Cluster cluster(block, static_shared().blocks);
  Reader<Source> reader(shared_logits<Source>());
  Pass<Source> pass = {block, cluster, reader};
  return body(pass);
}

template <class Source, class Body>
__device__ __noinline__ auto pass_function(uint32_t turns, Body body) {
  Block block(static_shared().warps, blockDim.x, turns);
  auto result = run_pass<Source>(block, body);
  return PassOutcome<decltype(result)>{result, block.turns()};
}

// Returns body(pass). The body must capture by value, since a reference would put what it refers to
// in local memory.
template <class Source, class Body>
JAX_SAMPLE_INLINE auto call_pass(Block& block, Body body) {
  const auto outcome = pass_function<Source>(block.turns(), body);
  block.resume(outcome.turns);
  return outcome.result;
}

}  // namespace jax_sample::cuda
