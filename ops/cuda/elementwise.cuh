#pragma once

#include "cuda/elements.cuh"
#include "cuda/launch.cuh"

namespace onnx_stable {
namespace {

// The first `packs` packs move with vector loads, and the other elements one by one.
template <class Function, class T>
__global__ void __launch_bounds__(kThreads)
    map_kernel(const T* a, const T* b, T* out, const __grid_constant__ Walk walk, int64_t packs) {
  constexpr int size = Pack<T>::size;
  for_each_item(packs, [&](int64_t i) {
    const Pack<T> x = load_pack(a + i * size);
    const Pack<T> y = Function::inputs > 1 ? load_pack(b + i * size) : x;
    Pack<T> result;
#pragma unroll
    for (int e = 0; e < size; ++e)
      result.at[e] = narrow<T>(Function::apply(widen(x.at[e]), widen(y.at[e])));
    store_pack(result, out + i * size);
  });
  for_each_item(walk.count - packs * size, [&](int64_t rest) {
    const int64_t i = packs * size + rest;
    const Offsets at = offsets_of(walk, i);
    const Compute<T> x = widen(a[at.a]);
    out[i] = narrow<T>(Function::apply(x, Function::inputs > 1 ? widen(b[at.b]) : x));
  });
}

template <class Function, class T>
void run_elementwise(const Problem& problem, cudaStream_t stream) {
  const T* a = static_cast<const T*>(problem.input[0]);
  const T* b = static_cast<const T*>(problem.input[Function::inputs - 1]);
  T* out = static_cast<T*>(problem.output[0]);
  const Walk& walk = problem.kept;
  const bool packed = walk.is_contiguous(0) && walk.is_contiguous(1) && is_pack_aligned(a) &&
                      is_pack_aligned(b) && is_pack_aligned(out);
  const int64_t packs = packed ? walk.count / Pack<T>::size : 0;
  const int64_t threads = most(packs, walk.count - packs * Pack<T>::size);
  launch(map_kernel<Function, T>, divide_up(threads, kThreads), stream, a, b, out, walk, packs);
}

}  // namespace
}  // namespace onnx_stable
