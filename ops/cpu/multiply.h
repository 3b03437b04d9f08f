// The inner loop of an ordinary matrix product.
#pragma once

#include "cpu/vec.h"
#include "problem.h"

namespace onnx_stable {
namespace {

// Six rows of two registers, two for a line of Y and one for a value of X fill AVX2's sixteen.
constexpr int kStripRows = 6;
// A product is summed in slices of this depth, which keeps a panel of Y in the first cache and
// the rounding error low.
constexpr int64_t kSliceDepth = 256;

template <class C>
struct MatrixView {
  const C* data;
  int64_t row_stride, column_stride;

  OS_INLINE const C* at(int64_t row, int64_t column) const {
    return data + row * row_stride + column * column_stride;
  }
};

// out (+)= x @ panel, where x has `rows` <= kStripRows rows and the panel is `depth` vectors.
template <class C>
OS_NOINLINE void multiply_strip(MatrixView<C> x, int64_t rows, const C* panel, int64_t depth,
                                bool accumulate, C* out, int64_t out_stride) {
  using V = Vec<C>;
  const C* row[kStripRows];
  V sums[kStripRows];
#pragma GCC unroll 6
  for (int r = 0; r < kStripRows; ++r) {
    row[r] = x.at(least(r, rows - 1), 0);
    sums[r] = V(0);
  }
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k) {
    const V line = V::load(panel + k * V::width);
#pragma GCC unroll 6
    for (int r = 0; r < kStripRows; ++r) {
      sums[r] = mul_add(V(row[r][k * x.column_stride]), line, sums[r]);
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < kStripRows; ++r) {
    if (r >= rows) break;
    C* to = out + r * out_stride;
    (accumulate ? V::load(to) + sums[r] : sums[r]).store(to);
  }
}

// out = x @ y. The rows of `out` have room for a whole number of vectors.
template <class C>
void multiply(MatrixView<C> x, MatrixView<C> y, int64_t rows, int64_t depth, int64_t columns,
              C* out, int64_t out_stride) {
  constexpr int64_t width = Vec<C>::width;
  alignas(64) C panel[kSliceDepth * width];
  for (int64_t k = 0; k < depth; k += kSliceDepth) {
    const int64_t slice = least(kSliceDepth, depth - k);
    for (int64_t j = 0; j < columns; j += width) {
      for (int64_t line = 0; line < slice; ++line) {
        for (int64_t lane = 0; lane < width; ++lane) {
          panel[line * width + lane] = *y.at(k + line, least(j + lane, columns - 1));
        }
      }
      for (int64_t i = 0; i < rows; i += kStripRows) {
        multiply_strip<C>({x.at(i, k), x.row_stride, x.column_stride}, least(kStripRows, rows - i),
                          panel, slice, k > 0, out + i * out_stride + j, out_stride);
      }
    }
  }
}

}  // namespace
}  // namespace onnx_stable
