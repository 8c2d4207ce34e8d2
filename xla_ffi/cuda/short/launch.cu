#include "cuda/short/kernels.cuh"
#include "cuda/short/launch.h"

namespace jax_sample::cuda {

Status launch_short_rows(const Problem& problem, LaunchOverrides overrides,
                         const Launcher& launcher) {
  const ShortLayout layout(problem.batch.rows, problem.vocab.size, overrides.row_lanes);
  const uint32_t threads = layout.block_threads(), block_rows = threads >> layout.log2_lanes;
  const Launch launch = {(problem.batch.rows - 1) / block_rows + 1, 1, threads,
                         threads * layout.bytes_per_lane()};
  const void* kernel = with_task(
      problem.task, [](auto task) { return address_of(sample_short_rows<decltype(task)::value>); });
  if (is_plain_score(problem)) kernel = address_of(score_short_rows);
  return launcher.launch("launching the short rows' kernel", kernel, launch, layout, problem);
}

}  // namespace jax_sample::cuda
