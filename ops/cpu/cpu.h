#pragma once

#include <stddef.h>

#include "problem.h"

namespace onnx_stable::cpu {

// Somebody else's threads. With a null `run`, everything happens on the calling thread.
struct Pool {
  void (*run)(const void* context, size_t tasks, void (*task)(void*, size_t), void* data);
  const void* context;
};

// Calls task(data, i) for each i, and throws std::bad_alloc if any of them did.
void run_tasks(const Pool& pool, int64_t tasks, void (*task)(const void*, int64_t),
               const void* data);

// kernels.cpp, compiled for one instruction set. The problem must have an output that is not empty.
// Sums are divided by shape alone, so the result has the same bits for any number of threads.
struct InstructionSet {
  const char* name;
  void (*run)(const Problem&, const Pool&);
};

// Those this processor can run, best first, up to an entry with a null name.
const InstructionSet* usable_instruction_sets();
const InstructionSet& best_instruction_set();

}  // namespace onnx_stable::cpu
