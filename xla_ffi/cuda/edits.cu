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
    make_edits(const __grid_constant__ Problem problem) {
  __shared__ ReduceStorage storage;
  AtomicBlock block(storage);
  EditMaker<AtomicBlock>::run(problem, blockIdx.x, block);
}

}  // namespace

Status launch_make_edits(const Problem& problem, const Launcher& launcher) {
  Device device;
  JAX_SAMPLE_TRY(query_device(address_of(make_edits), device));
  // The work is mostly waiting for memory. So all rows start at once if they can, and each gets as
  // many threads as that leaves.
  const uint32_t records = problem.batch.rows_in(problem.edit_records.axes);
  uint32_t threads = kMaxBlockThreads;
  while (threads > 256 && int64_t(records) * threads > device.sms * kMaxBlockThreads) threads /= 2;
  return launcher.launch("listing the edits", address_of(make_edits), {records, 1, threads},
                         problem);
}

}  // namespace jax_sample::cuda
