// An ordinary batched matrix product, tiled through shared memory. cuBLAS would be a dependency
// that the library could not load without.
#pragma once

#include "cuda/elements.cuh"
#include "cuda/launch.cuh"

namespace onnx_stable {
namespace {

constexpr int kTile = 64;       // a block computes kTile x kTile entries
constexpr int kTileDepth = 16;  // from this many columns of X and rows of Y at a time
constexpr int kSide = 16;       // with kSide x kSide threads
constexpr int kPerThread = kTile / kSide;
static_assert(kSide * kSide == kThreads);

// A factor as lines (rows of X, or columns of Y) of `depth` elements.
template <class C>
struct Factor {
  const C* data;
  int operand;  // whose offsets in the batch walk it follows, or -1 for one matrix per batch index
  int64_t lines, line_stride, depth_stride;
};

// One column of padding keeps the transposing stores off a single bank.
template <class C>
using SharedTile = C[kTileDepth][kTile + 1];

// Neighbouring threads read along whichever direction is contiguous.
template <class C>
__device__ __forceinline__ void load_tile(const Factor<C>& factor, const C* matrix,
                                          int64_t first_line, int64_t first_k, int64_t depth,
                                          SharedTile<C>& tile) {
  const bool along_depth = factor.depth_stride == 1;
  const int lines = int(least(kTile, factor.lines - first_line));
  const int columns = int(least(kTileDepth, depth - first_k));
  const int line_step = along_depth ? kThreads / kTileDepth : 0;
  const int k_step = along_depth ? 0 : kThreads / kTile;
  const int64_t step = line_step * factor.line_stride + k_step * factor.depth_stride;
  int line = along_depth ? threadIdx.x / kTileDepth : threadIdx.x % kTile;
  int k = along_depth ? threadIdx.x % kTileDepth : threadIdx.x / kTile;
  int64_t at = (first_line + line) * factor.line_stride + (first_k + k) * factor.depth_stride;
#pragma unroll
  for (int pass = 0; pass < kTile * kTileDepth / kThreads; ++pass) {
    tile[k][line] = line < lines && k < columns ? matrix[at] : C(0);
    line += line_step;
    k += k_step;
    at += step;
  }
}

template <class C>
__global__ void __launch_bounds__(kThreads, sizeof(C) == 4 ? 2 : 1)
    multiply_kernel(const Factor<C> x, const Factor<C> y, int64_t depth,
                    const __grid_constant__ Walk batch, C* out) {
  __shared__ SharedTile<C> x_tile, y_tile;
  const int row = threadIdx.x / kSide, column = threadIdx.x % kSide;
  const int64_t down = divide_up(x.lines, kTile), across = divide_up(y.lines, kTile);
  for (int64_t unit = blockIdx.x; unit < batch.count * down * across; unit += gridDim.x) {
    const int64_t matrix = unit / (down * across);
    const int64_t first_row = unit / across % down * kTile, first_column = unit % across * kTile;
    const Offsets operands = offsets_of(batch, matrix);
    const auto start_of = [&](const Factor<C>& factor) {
      const int64_t index = factor.operand < 0    ? matrix
                            : factor.operand == 0 ? operands.a
                                                  : operands.b;
      return factor.data + index * factor.lines * depth;
    };
    const C *x_matrix = start_of(x), *y_matrix = start_of(y);

    // Summing in slices of 256 keeps the rounding error of a deep product low.
    C total[kPerThread][kPerThread] = {};
    for (int64_t slice = 0; slice < depth; slice += 256) {
      C sums[kPerThread][kPerThread] = {};
#pragma unroll 1
      for (int64_t first_k = slice; first_k < least(depth, slice + 256); first_k += kTileDepth) {
        load_tile(x, x_matrix, first_row, first_k, depth, x_tile);
        load_tile(y, y_matrix, first_column, first_k, depth, y_tile);
        __syncthreads();
#pragma unroll 4
        for (int k = 0; k < kTileDepth; ++k) {
#pragma unroll
          for (int i = 0; i < kPerThread; ++i) {
#pragma unroll
            for (int j = 0; j < kPerThread; ++j) {
              sums[i][j] =
                  mul_add(x_tile[k][row + i * kSide], y_tile[k][column + j * kSide], sums[i][j]);
            }
          }
        }
        __syncthreads();
      }
#pragma unroll
      for (int e = 0; e < kPerThread * kPerThread; ++e) {
        total[e / kPerThread][e % kPerThread] += sums[e / kPerThread][e % kPerThread];
      }
    }
#pragma unroll
    for (int e = 0; e < kPerThread * kPerThread; ++e) {
      const int64_t i = first_row + row + e / kPerThread * kSide;
      const int64_t j = first_column + column + e % kPerThread * kSide;
      if (i < x.lines && j < y.lines) {
        out[(matrix * x.lines + i) * y.lines + j] = total[e / kPerThread][e % kPerThread];
      }
    }
  }
}

// out[matrix][i][j] = sum over k of x[i][k] y[j][k]
template <class C>
void multiply(const Factor<C>& x, const Factor<C>& y, int64_t depth, const Walk& batch, C* out,
              cudaStream_t stream) {
  const int64_t tiles = batch.count * divide_up(x.lines, kTile) * divide_up(y.lines, kTile);
  launch(multiply_kernel<C>, tiles, stream, x, y, depth, batch, out);
}

}  // namespace
}  // namespace onnx_stable
