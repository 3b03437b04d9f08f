// Parallel loops and their scratch memory.
#pragma once

#include <new>

#include "cpu/cpu.h"

namespace onnx_stable {
namespace {

using cpu::Pool;

// About 15 microseconds of work: enough to hide the pool's overhead.
constexpr int64_t kElementsPerTask = 32768;

// Calls body(begin, end) on consecutive ranges of at most `step` that cover [0, count).
template <class Body>
void for_ranges(const Pool& pool, int64_t count, int64_t step, const Body& body) {
  const auto range = [&](int64_t i) { body(i * step, least(count, (i + 1) * step)); };
  const auto task = [](const void* data, int64_t i) { (*static_cast<decltype(&range)>(data))(i); };
  cpu::run_tasks(pool, divide_up(count, step), task, &range);
}

// How many items of `elements` each make up one task.
inline int64_t items_per_task(int64_t elements) {
  return most(1, kElementsPerTask / most(1, elements));
}

// Uninitialised, and allocated on first use: the direct paths never touch theirs.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : count_(count) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { ::operator delete(block_); }

  T* get() {
    if (!block_) block_ = ::operator new(count_ * sizeof(T) + kAlignment);
    const uintptr_t slack = -reinterpret_cast<uintptr_t>(block_) % kAlignment;
    return reinterpret_cast<T*>(static_cast<char*>(block_) + slack);
  }

 private:
  static constexpr size_t kAlignment = 64;
  int64_t count_;
  void* block_ = nullptr;
};

}  // namespace
}  // namespace onnx_stable
