// Loading CUB's kernels ahead of their launch. They have no names that we could pass to CUDA's
// runtime, but the driver can list them, as they are in the same module as the pipeline's own.
#pragma once

#include <cuda.h>

#include <vector>

#include "cuda/errors.h"

namespace jax_sample::cuda {

// Returns null if the driver is older than CUDA 12.4. The module does not link against the driver,
// so that importing it needs none.
template <class Function>
Function* driver_function(const char* name) {
  void* address = nullptr;
  if (cudaGetDriverEntryPointByVersion(name, &address, 12040, cudaEnableDefault))
    cudaGetLastError();
  return reinterpret_cast<Function*>(address);
}

// Loads all kernels that were compiled in the same file as this one. Any that the driver cannot
// load here is loaded by its launch, which also reports the error.
inline Status load_module_of(const void* kernel) {
  cudaFunction_t function;
  JAX_SAMPLE_TRY(check(cudaGetFuncBySymbol(&function, kernel), "loading a kernel"));
  static const auto module_of = driver_function<decltype(cuFuncGetModule)>("cuFuncGetModule");
  static const auto count_in =
      driver_function<decltype(cuModuleGetFunctionCount)>("cuModuleGetFunctionCount");
  static const auto list_in =
      driver_function<decltype(cuModuleEnumerateFunctions)>("cuModuleEnumerateFunctions");
  static const auto load = driver_function<decltype(cuFuncLoad)>("cuFuncLoad");

  CUmodule module;
  unsigned count;
  if (!load || module_of(&module, function) || count_in(&count, module)) return {};
  std::vector<CUfunction> functions(count);
  if (list_in(functions.data(), count, module)) return {};
  for (const CUfunction each : functions) load(each);
  return {};
}

}  // namespace jax_sample::cuda
