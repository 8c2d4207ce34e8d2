// The floor: a kernel that reads the logits with 16-byte loads and does nothing else.
#include <algorithm>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

constexpr size_t kThreads = 256, kLoads = 4, kPerBlock = kThreads * kLoads;

__global__ void read_all(const uint4* packets, size_t count, int* result) {
  uint32_t mixed = 0;
  for (size_t first = blockIdx.x * kPerBlock + threadIdx.x; first < count;
       first += gridDim.x * kPerBlock) {
#pragma unroll
    for (size_t load = 0; load < kLoads; ++load) {
      const uint4 packet = packets[min(first + load * kThreads, count - 1)];
      mixed ^= packet.x ^ packet.y ^ packet.z ^ packet.w;
    }
  }
  if (mixed == 0x9e3779b9) *result = 1;  // so that the loads are not optimised away
}

ffi::Error launch(cudaStream_t stream, ffi::AnyBuffer logits, ffi::ResultBuffer<ffi::S32> result) {
  const size_t count = logits.size_bytes() / sizeof(uint4);
  read_all<<<std::min<size_t>(count / kPerBlock + 1, 2048), kThreads, 0, stream>>>(
      static_cast<const uint4*>(logits.untyped_data()), count, result->typed_data());
  const cudaError_t error = cudaGetLastError();
  return error ? ffi::Error::Internal(cudaGetErrorString(error)) : ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(read_floor, launch,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<ffi::Buffer<ffi::S32>>(),
                              {ffi::Traits::kCmdBufferCompatible});
