// The few CUDA calls whose results onnxruntime reads while it builds a session. Device memory is
// the heap. stand_ins.py makes every other call report success and do nothing.
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>

// The driver's own call. DRIVER_VERSION=12040 makes it one for CUDA 12.4.
int cuDriverGetVersion(int* version) {
  const char* given = getenv("DRIVER_VERSION");
  return *version = given ? atoi(given) : CUDART_VERSION, 0;
}

cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* device, int index) {
  *device = (struct cudaDeviceProp){
      .major = 8, .warpSize = 32, .maxThreadsPerBlock = 1024, .multiProcessorCount = 1};
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  return *available = *total = (size_t)1 << 32, cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  return posix_memalign(memory, 256, bytes) ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaMallocHost(void** memory, size_t bytes) { return cudaMalloc(memory, bytes); }
cudaError_t cudaFree(void* memory) { return free(memory), cudaSuccess; }
cudaError_t cudaFreeHost(void* memory) { return cudaFree(memory); }

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, enum cudaMemcpyKind kind) {
  return memmove(to, from, bytes), cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return cudaMemcpy(to, from, bytes, kind);
}
