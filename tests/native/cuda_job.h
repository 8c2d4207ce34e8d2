// A seeded problem on the device, which the CUDA tests run on each route.
#pragma once

#include "cases.h"
#include "cuda/fused.h"
#include "cuda/sort/plan.h"

namespace jax_sample::test {

inline void must(const Status& status) {
  if (status.ok()) return;
  printf("%s\n", status.message.c_str());
  exit(1);
}

inline void must(cudaError_t error) { must(cuda::check(error, "a call of the test's")); }

class DeviceMemory {
 public:
  ~DeviceMemory() {
    for (void* block : blocks_) cudaFree(block);
  }

  void* allocate(size_t bytes) {
    must(cudaMalloc(&blocks_.emplace_back(), bytes));
    return blocks_.back();
  }

  template <class T>
  T* copy(const std::vector<T>& values) {
    void* block = allocate(values.size() * sizeof(T));
    must(cudaMemcpy(block, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
    must(cudaDeviceSynchronize());
    return static_cast<T*>(block);
  }

  std::vector<uint32_t> take(void* block, size_t count) {
    std::vector<uint32_t> words(count);
    must(cudaDeviceSynchronize());
    must(cudaMemcpy(words.data(), block, 4 * count, cudaMemcpyDeviceToHost));
    must(cudaMemset(block, 0x5a, 4 * count));
    must(cudaDeviceSynchronize());
    return words;
  }

 private:
  std::vector<void*> blocks_;
};

// A problem with its own stream and workspace.
struct Job : Case<DeviceMemory> {
  Job(LogitType type, Task task, uint32_t rows, int32_t vocab, uint32_t seed, Model model = {})
      : Case(type, task, rows, vocab, seed, model), sort_plan(rows, vocab, type) {
    // One byte in, because a plan takes a workspace at any address.
    workspace = static_cast<char*>(memory.allocate(sort_plan.workspace_size() + 1)) + 1;
    must(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  }

  ~Job() { cudaStreamDestroy(stream); }

  Status sort() {
    return sort_plan.run(problem, {workspace, sort_plan.workspace_size()}, {stream});
  }

  Status fuse(cuda::LaunchOverrides shape = {}, Workspaces workspaces = {}) {
    return cuda::run_fused(problem, workspaces, shape, {stream});
  }

  // Unlike Python, this also gives them to short rows.
  Workspaces tile_workspaces() {
    Workspaces workspaces = cuda::tiled_workspaces(problem);
    for_each_workspace(workspaces, [&](const char*, Workspace& workspace) {
      if (workspace.bytes) workspace.data = memory.allocate(workspace.bytes);
    });
    return workspaces;
  }

  cuda::SortPlan sort_plan;
  DeviceMemory memory;
  char* workspace;
  cudaStream_t stream;
};

}  // namespace jax_sample::test
