// Stands in for CUDA's header, so that the kernels' own source compiles and runs on the host.
// Each thread of a block is a fiber, and blocks run one after another. Device memory is the heap
// and shared memory is static, where the address sanitizer watches both.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <functional>
#include <memory>  // uses the word __noinline__, so it must come before the macro

#define __global__
#define __device__
#define __shared__ static
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __noinline__

struct dim3 {
  unsigned x;
  dim3(unsigned size = 1) : x(size) {}
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

extern dim3 threadIdx, blockIdx, gridDim;

void __syncthreads();
double emulated_shuffle(unsigned mask, double value, int distance);

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return T(emulated_shuffle(mask, value, distance));
}

// The undefined-behaviour sanitizer checks the alignment, as the hardware would.
inline uint4 __ldg(const uint4* from) { return *from; }
inline void __stwb(uint4* to, uint4 value) { *to = value; }

inline int atomicOr(int* address, int bits) {
  const int old = *address;
  *address |= bits;
  return old;
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorNoKernelImageForDevice };
enum cudaDeviceAttr { cudaDevAttrMemoryPoolsSupported };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice };
enum { cudaMemAllocationTypePinned, cudaMemLocationTypeDevice, cudaMemPoolAttrReleaseThreshold };
constexpr unsigned cudaStreamNonBlocking = 1;
using cudaStream_t = struct EmulatedStream*;
using cudaMemPool_t = struct EmulatedPool*;

struct cudaMemPoolProps {
  int allocType;
  struct {
    int type, id;
  } location;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

cudaError_t emulated_launch(const cudaLaunchConfig_t& config, const std::function<void()>& thread);

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  return emulated_launch(*config, [&] { kernel(arguments...); });
}

const char* cudaGetErrorString(cudaError_t);
// Device 0 has memory pools, and device 1 has none.
cudaError_t cudaSetDevice(int device);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int device);
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned);
cudaError_t cudaStreamSynchronize(cudaStream_t);
cudaError_t cudaMemPoolCreate(cudaMemPool_t*, const cudaMemPoolProps*);
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, int, void*);
cudaError_t cudaMalloc(void** memory, size_t bytes);
cudaError_t cudaFree(void* memory);
cudaError_t cudaMallocFromPoolAsync(void** memory, size_t bytes, cudaMemPool_t, cudaStream_t);
cudaError_t cudaFreeAsync(void* memory, cudaStream_t);
cudaError_t cudaMemsetAsync(void* memory, int byte, size_t bytes, cudaStream_t);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t);
