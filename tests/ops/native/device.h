// Device memory for the CUDA checks, on a GPU or under the emulation.
#pragma once

#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <deque>

#include "cases.h"
#include "cuda/run.h"

namespace checks {

inline void must(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::printf("FAILED: CUDA: %s\n", cudaGetErrorString(error));
  std::exit(1);
}

inline cudaStream_t the_stream() {
  static cudaStream_t stream = nullptr;
  if (!stream) must(cudaStreamCreate(&stream));
  return stream;
}

// A copy of some bytes, `displacement` past an aligned address. Null when there are none.
class DeviceBytes {
 public:
  explicit DeviceBytes(const Bytes& bytes, size_t displacement = 0) : displacement_(displacement) {
    if (bytes.empty()) return;
    must(cudaMalloc(&block_, displacement + bytes.size()));
    must(cudaMemcpyAsync(data(), bytes.data(), bytes.size(), cudaMemcpyHostToDevice, the_stream()));
  }
  DeviceBytes(const DeviceBytes&) = delete;
  DeviceBytes& operator=(const DeviceBytes&) = delete;
  ~DeviceBytes() { cudaFree(block_); }

  void* data() const { return block_ ? static_cast<char*>(block_) + displacement_ : nullptr; }

  void copy_to(Bytes& bytes) const {
    if (!block_) return;
    must(cudaMemcpyAsync(bytes.data(), data(), bytes.size(), cudaMemcpyDeviceToHost, the_stream()));
    must(cudaStreamSynchronize(the_stream()));
  }

 private:
  size_t displacement_;
  void* block_ = nullptr;
};

// Runs a problem on the device. Every fifth time one tensor is misaligned, as a view of a larger
// buffer may be, and vector loads must then be avoided.
inline void run_on_device(Problem problem, const std::vector<Bytes>& inputs,
                          std::vector<Bytes>& outputs) {
  static size_t calls = 0;
  const size_t misaligned = ++calls % 5 ? SIZE_MAX : calls / 5 % (inputs.size() + 1);
  std::deque<DeviceBytes> tensors;
  const auto upload = [&](const Bytes& bytes) {
    return tensors.emplace_back(bytes, tensors.size() == misaligned ? size_of(problem.type) : 0)
        .data();
  };
  for (size_t i = 0; i < inputs.size(); ++i) problem.input[i] = upload(inputs[i]);
  for (size_t i = 0; i < outputs.size(); ++i) problem.output[i] = upload(outputs[i]);
  onnx_stable::cuda::run(problem, the_stream());
  for (size_t i = 0; i < outputs.size(); ++i) tensors[inputs.size() + i].copy_to(outputs[i]);
}

}  // namespace checks
