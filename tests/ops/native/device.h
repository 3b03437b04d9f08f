// Device memory for the CUDA checks, on a GPU or under the emulation.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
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

// Non-blocking, as onnxruntime's are: work that strays to the default stream is not waited for.
inline cudaStream_t the_stream() {
  static cudaStream_t stream = nullptr;
  if (!stream) must(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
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

 private:
  size_t displacement_;
  void* block_ = nullptr;
};

// Sees to it that `queue` takes effect. It may take effect twice if it leaves its inputs intact.
using Submit = void (*)(const std::function<void()>& queue, bool keeps_inputs);

inline void at_once(const std::function<void()>& queue, bool) { queue(); }

// Runs a problem on the device. Every fifth time one tensor is misaligned, as a view of a larger
// buffer may be, and vector loads must then be avoided. Every third time one output lies over one
// input, exactly or an element further on.
template <Submit submit>
void run_on_device(Problem problem, const std::vector<Bytes>& inputs, std::vector<Bytes>& outputs) {
  static size_t calls = 0;
  const size_t element = size_of(problem.type);
  const size_t misaligned = ++calls % 5 ? SIZE_MAX : calls / 5 % (inputs.size() + 1);
  const size_t turn = calls / 3, pairs = inputs.size() * outputs.size();
  const size_t under = calls % 3 ? SIZE_MAX : turn % inputs.size();
  const size_t over = calls % 3 ? SIZE_MAX : turn % pairs / inputs.size();
  const size_t offset = turn / pairs % 2 * element;

  std::deque<DeviceBytes> tensors;
  const auto upload = [&](const Bytes& bytes) {
    return static_cast<char*>(
        tensors.emplace_back(bytes, tensors.size() == misaligned ? element : 0).data());
  };
  Sizes sizes = {};
  char* shared = nullptr;
  for (size_t i = 0; i < inputs.size(); ++i) {
    Bytes bytes = inputs[i];
    if (i == under) bytes.resize(std::max(bytes.size(), offset + outputs[over].size()));
    char* input = upload(bytes);
    if (i == under) shared = input;
    problem.input[i] = input;
    sizes.input[i] = inputs[i].size();
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    problem.output[i] = i == over && !outputs[i].empty() ? shared + offset : upload(outputs[i]);
    sizes.output[i] = outputs[i].size();
  }
  submit([&] { onnx_stable::cuda::run(problem, sizes, the_stream()); }, under == SIZE_MAX);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].empty()) continue;
    must(cudaMemcpyAsync(outputs[i].data(), problem.output[i], outputs[i].size(),
                         cudaMemcpyDeviceToHost, the_stream()));
  }
  must(cudaStreamSynchronize(the_stream()));
}

}  // namespace checks
