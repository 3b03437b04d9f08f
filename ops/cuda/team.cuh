// The threads of a block that share a row, and how they combine their values.
#pragma once

#include "cuda/launch.cuh"
#include "math/rows.h"

namespace onnx_stable {
namespace {

// A team is the threads whose indices differ only in the bits [first_bit, first_bit + bits).
// With first_bit = 0 its members are neighbours: part of a warp, a warp or the block. Otherwise
// neighbours work on neighbouring rows, which is what coalesces along any axis but the last.
struct Teams {
  int first_bit, bits;

  OS_INLINE int size() const { return 1 << bits; }
  OS_INLINE int per_block() const { return kThreads >> bits; }

  __device__ __forceinline__ int member() const {
    return (threadIdx.x >> first_bit) & (size() - 1);
  }

  __device__ __forceinline__ int team() const {
    return (threadIdx.x & ((1 << first_bit) - 1)) |
           (threadIdx.x >> (first_bit + bits) << first_bit);
  }

  // Every thread of the block must call this. `merge` is commutative, so all members of a team
  // end with the same bits.
  template <class C, int N, class Merge>
  __device__ __forceinline__ Tuple<C, N> combine(Tuple<C, N> own, Merge merge) const {
    __shared__ C exchange[N][kThreads];
#pragma unroll 1
    for (int distance = 1 << first_bit; distance < 1 << (first_bit + bits); distance *= 2) {
      Tuple<C, N> other;
      if (distance < kWarp) {
        for (int i = 0; i < N; ++i) other[i] = __shfl_xor_sync(0xffffffffu, own[i], distance);
      } else {
        for (int i = 0; i < N; ++i) exchange[i][threadIdx.x] = own[i];
        __syncthreads();
        for (int i = 0; i < N; ++i) other[i] = exchange[i][threadIdx.x ^ distance];
        __syncthreads();
      }
      own = merge(own, other);
    }
    return own;
  }
};

// The smallest number of bits, up to `limit`, that can count to `count`.
int bits_for(int64_t count, int limit) {
  int bits = 0;
  while (bits < limit && (int64_t(1) << bits) < count) ++bits;
  return bits;
}

// For rows of `length` elements, `side_by_side` of which are interleaved in memory.
Teams teams_for(int64_t length, int64_t side_by_side) {
  constexpr int kWarpBits = 5, kBlockBits = 8;
  static_assert(1 << kWarpBits == kWarp && 1 << kBlockBits == kThreads);
  // Eight elements to a thread pay for combining the team's values.
  const int wanted = bits_for(divide_up(length, 8), kBlockBits);
  if (side_by_side == 1) {
    // Stay within a warp, which needs no barrier, until the row is long.
    return {0, length <= 1024 ? int(least(wanted, kWarpBits)) : wanted};
  }
  const int bits = int(least(wanted, kBlockBits - bits_for(side_by_side, kWarpBits)));
  return {kBlockBits - bits, bits};
}

struct LargerPeak {
  template <class C>
  __device__ __forceinline__ Tuple<C, 1> operator()(Tuple<C, 1> a, Tuple<C, 1> b) const {
    return {{larger(a[0], b[0])}};
  }
};

// One thread's sums. Runs of 16 terms are added up apart, which keeps the rounding error low.
template <class Row>
struct Accumulator {
  typename Row::Sums total = Row::none(), run = Row::none();
  int length = 0;

  __device__ __forceinline__ void count(int terms) {
    length += terms;
    if (length < 16) return;
    total = sums();
    run = Row::none();
    length = 0;
  }

  __device__ __forceinline__ typename Row::Sums sums() const { return Row::merge(total, run); }
};

}  // namespace
}  // namespace onnx_stable
