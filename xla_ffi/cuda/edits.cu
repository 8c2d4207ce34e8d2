#include "core/make_edits.h"
#include "cuda/common/collectives.cuh"
#include "cuda/device.h"
#include "cuda/edits.h"

namespace jax_sample::cuda {
namespace {

// The Group of core/make_edits.h.
struct AtomicBlock : Block {
  using Block::Block;

  JAX_SAMPLE_INLINE void sync() const { __syncthreads(); }
  JAX_SAMPLE_INLINE void or_with(uint32_t* word, uint32_t bits) const { atomicOr(word, bits); }
  JAX_SAMPLE_INLINE void max_with(uint32_t* word, uint32_t value) const { atomicMax(word, value); }
  JAX_SAMPLE_INLINE void add(uint32_t* sum, uint32_t term) const { atomicAdd(sum, term); }
  JAX_SAMPLE_INLINE void add(uint64_t* sum, uint64_t term) const {
    atomicAdd(reinterpret_cast<unsigned long long*>(sum), term);
  }
};

__global__ void __launch_bounds__(kMaxBlockThreads, 1)
    make_edits(const __grid_constant__ Problem problem, uint32_t shared_words) {
  extern __shared__ uint4 shared[];
  __shared__ ReduceStorage storage;
  AtomicBlock block(storage);
  EditMaker<AtomicBlock>::run(problem, blockIdx.x, block,
                              {reinterpret_cast<uint32_t*>(shared), shared_words});
}

}  // namespace

Status launch_make_edits(const Problem& problem, const Launcher& launcher) {
  Device device;
  JAX_SAMPLE_TRY(query_device(address_of(make_edits), device));
  // Two blocks fit an SM, each with a kibibyte that CUDA keeps. The limit is always set to the same
  // value, so concurrent calls cannot disturb each other.
  const int most_bytes = device.shared_bytes / 2 - int(device.kernel.sharedSizeBytes) - 1024;
  JAX_SAMPLE_TRY(
      check(cudaFuncSetAttribute(address_of(make_edits),
                                 cudaFuncAttributeMaxDynamicSharedMemorySize, most_bytes),
            "configuring the kernel"));
  const uint32_t words = std::min<uint64_t>(problem.edit_records.stride, most_bytes / 4);
  const uint32_t records = problem.batch.rows_in(problem.edit_records.axes);
  const uint32_t threads = int64_t(records) > device.sms ? kMaxBlockThreads / 2 : kMaxBlockThreads;
  return launcher.launch("listing the edits", address_of(make_edits),
                         {records, 1, threads, 4 * words}, problem, words);
}

}  // namespace jax_sample::cuda
