#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, gridDim;

namespace {

constexpr unsigned kWarp = 32;
constexpr size_t kStackBytes = 128 << 10;

[[noreturn]] void fail(const char* what) {
  std::printf("FAILED: %s (block %u)\n", what, blockIdx.x);
  std::exit(1);
}

// A place to resume. swapcontext would cost a system call at each of many million switches.
struct Context {
  void* registers[5];
  const void* stack = nullptr;
  size_t stack_bytes = 0;
};

[[gnu::noinline, gnu::no_sanitize_address, noreturn]] void jump(Context& to) {
  __builtin_longjmp(to.registers, 1);
}

[[gnu::noinline, gnu::no_sanitize_address]] void switch_context(Context& from, Context& to) {
  void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
  if (__builtin_setjmp(from.registers) == 0) jump(to);
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

enum class State { Running, AtShuffle, AtBarrier, Done };

struct Fiber {
  Context context;
  State state;
  const void* waiting_at;
  double offered, received;
  int distance;
};

Context scheduler;
Fiber fibers[1024];
const std::function<void()>* kernel;

void wait(State state, const void* place) {
  Fiber& self = fibers[threadIdx.x];
  self.state = state;
  self.waiting_at = place;
  switch_context(self.context, scheduler);
}

void fiber_main() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_bytes);
  for (;;) {
    wait(State::Done, nullptr);
    (*kernel)();
  }
}

[[gnu::noinline, gnu::no_sanitize_address]] void create(unsigned thread) {
  Context& context = fibers[thread].context;
  static ucontext_t start;
  getcontext(&start);
  context.stack = start.uc_stack.ss_sp = std::malloc(kStackBytes);
  context.stack_bytes = start.uc_stack.ss_size = kStackBytes;
  makecontext(&start, fiber_main, 0);
  threadIdx.x = thread;
  void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(&fake_stack, context.stack, kStackBytes);
  if (__builtin_setjmp(scheduler.registers) == 0) setcontext(&start);
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

// Runs a warp as far as it can go: to a barrier, or to the end.
void run_warp(Fiber* lanes, bool backwards) {
  for (;;) {
    for (unsigned i = 0; i < kWarp; ++i) {
      Fiber& lane = lanes[backwards ? kWarp - 1 - i : i];
      threadIdx.x = unsigned(&lane - fibers);
      switch_context(scheduler, lane.context);
    }
    for (unsigned i = 0; i < kWarp; ++i) {
      if (lanes[i].state != lanes[0].state || lanes[i].waiting_at != lanes[0].waiting_at) {
        fail("the threads of a warp wait at different places");
      }
    }
    if (lanes[0].state != State::AtShuffle) return;
    for (unsigned i = 0; i < kWarp; ++i) lanes[i].received = lanes[i ^ lanes[i].distance].offered;
  }
}

// Warps run as far apart as barriers allow, so a missing barrier gives a wrong result. The order
// alternates, to show the race from either side.
void run_block(unsigned threads) {
  static bool backwards = false;
  backwards = !backwards;
  do {
    for (unsigned first = 0; first < threads; first += kWarp) {
      run_warp(fibers + (backwards ? threads - kWarp - first : first), backwards);
    }
    for (unsigned first = 0; first < threads; first += kWarp) {
      if (fibers[first].waiting_at != fibers[0].waiting_at) fail("not all warps reach a barrier");
    }
  } while (fibers[0].state != State::Done);
}

int current_device = 0;

// Anything queued on the default stream would not be ordered with onnxruntime's work.
cudaError_t on(cudaStream_t stream) { return stream ? cudaSuccess : cudaErrorInvalidValue; }

}  // namespace

void __syncthreads() { wait(State::AtBarrier, __builtin_return_address(0)); }

double emulated_shuffle(unsigned mask, double value, int distance) {
  if (mask != 0xffffffff || distance <= 0 || distance >= int(kWarp))
    fail("a shuffle leaves its warp");
  Fiber& self = fibers[threadIdx.x];
  self.offered = value;
  self.distance = distance;
  wait(State::AtShuffle, __builtin_return_address(0));
  return self.received;
}

cudaError_t emulated_launch(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  const unsigned threads = config.blockDim.x;
  if (config.gridDim.x == 0 || threads == 0 || threads > 1024 || threads % kWarp) {
    return cudaErrorInvalidValue;
  }
  for (unsigned i = 0; i < threads; ++i) {
    if (!fibers[i].context.stack) create(i);
  }
  kernel = &thread;
  gridDim = config.gridDim;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_block(threads);
  return on(config.stream);
}

const char* cudaGetErrorString(cudaError_t) { return "invalid value"; }
cudaError_t cudaSetDevice(int device) { return current_device = device, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = current_device, cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return on(stream); }
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, int, void*) { return cudaSuccess; }
cudaError_t cudaFree(void* memory) { return std::free(memory), cudaSuccess; }
cudaError_t cudaFreeAsync(void* memory, cudaStream_t stream) {
  return cudaFree(memory), on(stream);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int device) {
  return *value = device == 0, cudaSuccess;
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  static char only;
  *pool = reinterpret_cast<cudaMemPool_t>(&only);
  return properties->location.id == 0 ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  static char only;
  *stream = reinterpret_cast<cudaStream_t>(&only);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  if (posix_memalign(memory, 256, bytes)) return cudaErrorInvalidValue;
  memset(*memory, 0xff, bytes);  // NaN, so that reading what nobody wrote shows
  return cudaSuccess;
}

cudaError_t cudaMallocFromPoolAsync(void** memory, size_t bytes, cudaMemPool_t pool,
                                    cudaStream_t stream) {
  return stream && pool && current_device == 0 ? cudaMalloc(memory, bytes) : cudaErrorInvalidValue;
}

cudaError_t cudaMemsetAsync(void* memory, int byte, size_t bytes, cudaStream_t stream) {
  memset(memory, byte, bytes);
  return on(stream);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  memcpy(to, from, bytes);
  return on(stream);
}
