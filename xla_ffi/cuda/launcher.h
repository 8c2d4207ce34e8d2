// Every kernel of ours starts here.
#pragma once

#include <cstdint>

#include "cuda/errors.h"

namespace jax_sample::cuda {

struct Launch {
  // A grid has no third dimension, because core/threefry.h relies on gridDim.z being 1.
  uint32_t blocks_x, blocks_y;
  uint32_t block_threads;
  uint32_t shared_bytes = 0;
  bool clustered = false;  // whether the blocks along y make one cluster
  bool early = false;      // whether the kernel may start before the last one has ended

  // The result points to `attribute`.
  cudaLaunchConfig_t config(cudaStream_t stream, cudaLaunchAttribute& attribute) const {
    if (clustered) {
      attribute = {cudaLaunchAttributeClusterDimension};
      attribute.val.clusterDim = {1, blocks_y, 1};
    } else {
      attribute = {cudaLaunchAttributeProgrammaticStreamSerialization};
      attribute.val.programmaticStreamSerializationAllowed = 1;
    }
    return {dim3(blocks_x, blocks_y), dim3(block_threads), shared_bytes, stream, &attribute,
            clustered || early};
  }
};

struct Launcher {
  cudaStream_t stream;
  bool only_load = false;  // load each kernel onto the device, and enqueue nothing
  // Whether the work shares no result with the last kernel on the stream, and so may overlap it.
  bool is_independent = false;
  // Whether a kernel of ours follows the work, and so may be let start early. XLA's own kernels
  // must not be: they read some operands before they wait.
  bool precedes_ours = false;

  // Enqueues `kernel`, whose parameters must have exactly the types of `arguments`.
  template <class... Arguments>
  Status launch(const char* action, const void* kernel, const Launch& launch,
                const Arguments&... arguments) const {
    if (only_load) {
      cudaFuncAttributes unused;
      return check(cudaFuncGetAttributes(&unused, kernel), "loading a kernel");
    }
    cudaLaunchAttribute attribute;
    const cudaLaunchConfig_t config = launch.config(stream, attribute);
    void* addresses[] = {const_cast<Arguments*>(&arguments)...};
    return check(cudaLaunchKernelExC(&config, kernel, addresses), action);
  }
};

template <class... Parameters>
const void* address_of(void (*kernel)(Parameters...)) {
  return reinterpret_cast<const void*>(kernel);
}

}  // namespace jax_sample::cuda
