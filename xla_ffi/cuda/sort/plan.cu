#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <cub/device/device_segmented_reduce.cuh>

#include "cuda/sort/kernels.cuh"
#include "cuda/sort/load_module.h"
#include "cuda/sort/plan.h"

namespace jax_sample::cuda {
namespace {

constexpr uint32_t kMapThreads = 256;

struct RowStart {
  int32_t vocab;
  __host__ __device__ int32_t operator()(int32_t row) const { return row * vocab; }
};

template <class Value>
class Pipeline {
 public:
  Pipeline(const Problem& problem, Chunk chunk, const SortWorkspace& layout, char* base,
           const Launcher& launcher)
      : problem_(problem),
        chunk_(chunk),
        launcher_(launcher),
        keys_(reinterpret_cast<uint64_t*>(base + layout.keys[0]),
              reinterpret_cast<uint64_t*>(base + layout.keys[1])),
        indices_(reinterpret_cast<uint32_t*>(base + layout.indices[0]),
                 reinterpret_cast<uint32_t*>(base + layout.indices[1])),
        temporary_(base + layout.temporary),
        temporary_bytes_(layout.temporary_bytes) {}

  Status run() {
    if (problem_.all_greedy && !has_results_beyond_token(problem_)) return run_greedy();
    JAX_SAMPLE_TRY(sort());
    Weight* weights = keys_.Alternate();
    JAX_SAMPLE_TRY(map("weighing", weigh<Value>, chunk_.tokens, indices_.Current(), weights));
    JAX_SAMPLE_TRY(call_cub("CUB's scan", [&](void* temporary, size_t& bytes) {
      return cub::DeviceScan::InclusiveSum(temporary, bytes, weights, weights, chunk_.tokens,
                                           launcher_.stream);
    }));
    const auto kernel = pick<Value, kTaskForAll<Value>>;
    return launch("picking", kernel, chunk_.rows, kMaxBlockThreads, indices_.Current(), weights);
  }

 private:
  Status sort() {
    // The low bits of a widened 16-bit logit follow from its sign, so the sort can skip them.
    const int first_bit = problem_.soft_cap.cap                   ? 0
                          : problem_.type == LogitType::kBFloat16 ? 16
                          : problem_.type == LogitType::kFloat16  ? 13
                                                                  : 0;
    int row_bits = 0;
    while ((chunk_.rows - 1) >> row_bits) ++row_bits;
    constexpr int kHalves = sizeof(Value) / 4;
    for (int half = 0; half < kHalves; ++half) {
      JAX_SAMPLE_TRY(map("filling keys", fill_keys<Value>, chunk_.tokens, half, keys_.Current(),
                         indices_.Current()));
      const int end_bit = half == kHalves - 1 ? 32 + row_bits : 32;
      JAX_SAMPLE_TRY(call_cub("CUB's sort", [&](void* temporary, size_t& bytes) {
        return cub::DeviceRadixSort::SortPairsDescending(
            temporary, bytes, keys_, indices_, chunk_.tokens, first_bit, end_bit, launcher_.stream);
      }));
    }
    return {};
  }

  Status run_greedy() {
    const thrust::counting_iterator<int32_t> counter(0);
    const auto keys = thrust::make_transform_iterator(counter, KeyOfLogit<Value>{problem_, chunk_});
    const auto starts = thrust::make_transform_iterator(counter, RowStart{problem_.vocab.size});
    auto* winners = reinterpret_cast<Winner<Value>*>(keys_.Current());
    JAX_SAMPLE_TRY(call_cub("CUB's ArgMax", [&](void* temporary, size_t& bytes) {
      return cub::DeviceSegmentedReduce::ArgMax(temporary, bytes, keys, winners, chunk_.rows,
                                                starts, starts + 1, launcher_.stream);
    }));
    return map("picking", pick_greedy<Value>, chunk_.rows, winners);
  }

  template <class Call>
  Status call_cub(const char* action, Call call) const {
    size_t bytes = 0;
    JAX_SAMPLE_TRY(check(call(nullptr, bytes), action));
    if (bytes > temporary_bytes_) {
      return {Status::kDeviceError, std::string(action) + " needs " + std::to_string(bytes) +
                                        " temporary bytes, and the plan has " +
                                        std::to_string(temporary_bytes_)};
    }
    return check(call(temporary_, bytes), action);
  }

  template <class Kernel, class... Arguments>
  Status launch(const char* action, Kernel kernel, uint32_t blocks, uint32_t threads,
                Arguments... arguments) const {
    return launcher_.launch(action, address_of(kernel), {blocks, 1, threads}, problem_, chunk_,
                            arguments...);
  }

  // One thread an item.
  template <class Kernel, class... Arguments>
  Status map(const char* action, Kernel kernel, uint32_t items, Arguments... arguments) const {
    return launch(action, kernel, (items + kMapThreads - 1) / kMapThreads, kMapThreads,
                  arguments...);
  }

  const Problem& problem_;
  const Chunk chunk_;
  const Launcher launcher_;
  cub::DoubleBuffer<uint64_t> keys_;
  cub::DoubleBuffer<uint32_t> indices_;
  void* const temporary_;
  const size_t temporary_bytes_;
};

}  // namespace

Status SortPlan::run(const Problem& problem, Workspace workspace, const Launcher& launcher) const {
  if (problem.batch.rows != rows_ || problem.vocab.size != vocab_ || problem.type != type_) {
    return invalid_argument("the plan was created for another shape or type");
  }
  if (has_edits(problem)) return invalid_argument("the sort takes no bias and no penalties");
  if (problem.parents.width != kAbsent) return invalid_argument("the sort walks no tree");
  if (workspace.bytes < workspace_size()) {
    return invalid_argument("the workspace has ", workspace.bytes, " bytes, and the plan needs ",
                            workspace_size());
  }
  if (launcher.only_load) return load_module_of(address_of(weigh<float>));
  char* base = static_cast<char*>(workspace.data) +
               -reinterpret_cast<uintptr_t>(workspace.data) % SortWorkspace::kAlignment;
  for (int64_t first = 0; first < rows_; first += layout_.chunk_rows) {
    const uint32_t rows = std::min(layout_.chunk_rows, rows_ - first);
    const Chunk chunk = {uint32_t(first), rows, uint32_t(rows * vocab_)};
    JAX_SAMPLE_TRY(type_ == LogitType::kFloat64
                       ? Pipeline<double>(problem, chunk, layout_, base, launcher).run()
                       : Pipeline<float>(problem, chunk, layout_, base, launcher).run());
  }
  return {};
}

}  // namespace jax_sample::cuda
