#pragma once

#include "problem.h"

namespace onnx_stable::cuda {

// Queues the op on a cudaStream_t of the current device and returns without waiting.
// The problem must have an output that is not empty. A CUDA error throws std::runtime_error.
void run(const Problem& problem, void* stream);

}  // namespace onnx_stable::cuda
