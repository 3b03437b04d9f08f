// LogMatMulExp and, with `Weights`, LogSoftmaxMatMul; math/products.h has the method. Each block of
// the result is a task of its own.
#pragma once

#include "cpu/multiply.h"
#include "cpu/passes.h"
#include "cpu/tasks.h"
#include "cpu/transfer.h"
#include "math/products.h"

namespace onnx_stable {
namespace {

template <class C, bool Weights>
class ProductBlock {
 public:
  static constexpr int64_t kMaxColumns = 256;

  ProductBlock(const Problem& problem, int64_t max_rows)
      : problem_(problem),
        depth_(problem.k),
        padded_depth_(round_up(problem.k, width)),
        stride_(round_up(least(problem.n, kMaxColumns), width)),
        row_shifts_(max_rows),
        row_totals_(max_rows),
        panels_(least(depth_, kSliceDepth) * stride_),
        sums_((depth_ > kSliceDepth ? max_rows : kStripRows) * stride_),
        exact_((stride_ + 2) * padded_depth_) {}

  void compute(int64_t matrix, int64_t first_row, int64_t rows, int64_t first_column) {
    a_ = (problem_.kept.offset(0, matrix) * problem_.m + first_row) * depth_;
    b_ = problem_.kept.offset(1, matrix) * depth_ * problem_.n + first_column;
    columns_ = least(kMaxColumns, problem_.n - first_column);
    has_columns_ = false;
    const int64_t out = (matrix * problem_.m + first_row) * problem_.n + first_column;

    shift_columns();
    if constexpr (!Weights) {
      if (0 < depth_ && depth_ <= kThin && problem_.n <= kThin && rows >= width) {
        return compute_thin(rows, out);
      }
    }
    for (int64_t k = 0; k == 0 || k < depth_; k += kSliceDepth) {
      const int64_t slice = least(kSliceDepth, depth_ - k);
      pack_panels(k, slice);
      for (int64_t i = 0; i < rows; i += kStripRows) {
        const int64_t strip = least(kStripRows, rows - i);
        for (int64_t r = 0; r < strip; ++r) {
          if (k == 0) shift_row(i + r);
          take_row_terms(i + r, k, slice, strip_[r]);
        }
        C* sums = sums_.get() + (depth_ > kSliceDepth ? i * stride_ : 0);
        for (int64_t j = 0; j < columns_; j += width) {
          multiply_strip<C>({strip_[0], kSliceDepth, 1}, strip, panels_.get() + j * slice, slice,
                            k > 0, sums + j, stride_);
        }
        if (k + slice < depth_) continue;
        for (int64_t r = 0; r < strip; ++r) {
          if constexpr (Weights) {
            finish_means(i + r, sums + r * stride_, out + (i + r) * problem_.n);
          } else {
            finish_row(i + r, sums + r * stride_, out + (i + r) * problem_.n);
          }
        }
      }
    }
  }

 private:
  using V = Vec<C>;
  using Row = LogSumExp<V>;
  static constexpr int64_t width = V::width;
  static constexpr C kHidden = -Format<C>::infinity;
  static constexpr int64_t kThin = 8;
  static constexpr C kHiddenInB = Weights ? 0 : kHidden;

  // `count` elements of an input, followed by hidden ones up to a whole vector.
  const C* fetch(int input, int64_t offset, int64_t count, C* room) const {
    if (count % width == 0 && is_stored_as<C>(problem_.type)) {
      return static_cast<const C*>(problem_.input[input]) + offset;
    }
    read(problem_.type, problem_.input[input], offset, count, room);
    fill(room, count, round_up(count, width), input ? kHiddenInB : kHidden);
    return room;
  }

  OS_NOINLINE void shift_columns() {
    V peaks[kMaxColumns / width];
    const int64_t groups = divide_up(columns_, width);
    for (int64_t g = 0; g < groups; ++g) peaks[g] = V(kHiddenInB);
    for (int64_t k = 0; k < depth_; ++k) {
      const C* line = fetch(1, b_ + k * problem_.n, columns_, line_);
      for (int64_t g = 0; g < groups; ++g) {
        const V b = V::load(line + g * width);
        peaks[g] = larger(Weights ? magnitude(b) : b, peaks[g]);
      }
    }
    for (int64_t g = 0; g < groups; ++g) {
      if constexpr (Weights) {
        column_shifts_[g] = weight_scale_for(peaks[g]);
      } else {
        column_shifts_[g] = shift_for(peaks[g]);
      }
    }
  }

  OS_NOINLINE void shift_row(int64_t i) {
    V peak(kHidden);
    for (int64_t k = 0; k < depth_; k += kSliceDepth) {
      const int64_t slice = least(kSliceDepth, depth_ - k);
      const C* line = fetch(0, a_ + i * depth_ + k, slice, line_);
      peak = larger(peak, largest_key<Row, C>({line, line, width, divide_up(slice, width)}));
    }
    row_shifts_.get()[i] = shift_for(V(largest_lane(peak)));
    if (Weights) row_totals_.get()[i] = 0;
  }

  OS_NOINLINE void pack_panels(int64_t first, int64_t slice) {
    C* panels = panels_.get();
    for (int64_t k = 0; k < slice; ++k) {
      const C* line = fetch(1, b_ + (first + k) * problem_.n, columns_, line_);
      for (int64_t j = 0; j < columns_; j += width) {
        column_shifts_[j / width].term(V::load(line + j)).store(panels + j * slice + k * width);
      }
    }
  }

  OS_NOINLINE void take_row_terms(int64_t i, int64_t first, int64_t slice, C* terms) {
    const Shift<V> shift = row_shifts_.get()[i];
    const C* line = fetch(0, a_ + i * depth_ + first, slice, line_);
    V total(0);
    for (int64_t k = 0; k < slice; k += width) {
      const V term = shift.term(V::load(line + k));
      term.store(terms + k);
      total = total + term;
    }
    if (Weights) row_totals_.get()[i] += double(sum_of_lanes(total));
  }

  // A row of A or of the result would leave most of a vector empty, so each lane takes a row.
  OS_NOINLINE void compute_thin(int64_t rows, int64_t out) {
    pack_panels(0, depth_);
    const C* const panels = panels_.get();
    const V trusted(smallest_trusted_sum<C>(depth_));
    const int64_t depth = depth_, columns = columns_;
    for (int64_t first = 0; first < rows; first += width) {
      const int64_t count = least(width, rows - first);
      alignas(64) C given[kThin * width] = {}, lines[kThin][width], results[kThin * width];
      read(problem_.type, problem_.input[0], a_ + first * depth, count * depth, given);
      for (int64_t k = 0; k < depth; ++k) {
        for (int64_t r = 0; r < width; ++r) lines[k][r] = given[r * depth + k];
      }
      V peak(kHidden), terms[kThin];
      for (int64_t k = 0; k < depth; ++k) peak = larger(V::load(lines[k]), peak);
      const Shift<V> shift = shift_for(peak);
      for (int64_t k = 0; k < depth; ++k) terms[k] = shift.term(V::load(lines[k]));

      for (int64_t j = 0; j < columns; ++j) {
        V sum(0);
        for (int64_t k = 0; k < depth; ++k) {
          sum =
              mul_add(terms[k], V(panels[j / width * width * depth + k * width + j % width]), sum);
        }
        const Shift<V>& group = column_shifts_[j / width];
        const Shift<V> own{V(group.base.lane(j % width)), V(0), V(group.rounder.lane(j % width))};
        log_of_product(sum, shift, own).store(line_);
        const V hard = select(sum > trusted, V(0), V(1));
        for (int64_t r = 0, n = any(hard > V(0)) ? count : 0; r < n; ++r) {
          if (hard.lane(r) == 0) continue;
          line_[r] =
              exact_entry(fetch(0, a_ + (first + r) * depth, depth, exact_.get()), column(j));
        }
        for (int64_t r = 0; r < width; ++r) results[r * columns + j] = line_[r];
      }
      write(problem_.type, results, count * columns, problem_.output[0], out + first * columns);
    }
  }

  OS_NOINLINE void finish_means(int64_t i, const C* sums, int64_t out) {
    const V divisor = softmax_divisor(V(C(row_totals_.get()[i])), depth_);
    const V trusted(smallest_trusted_sum<C>(depth_));
    alignas(64) C hard[kMaxColumns];
    V any_hard(0);
    for (int64_t j = 0; j < columns_; j += width) {
      const V sum = V::load(sums + j);
      const WeightScale<V>& scale = column_shifts_[j / width];
      log_of_easy_mean(sum, divisor, scale).store(line_ + j);
      select(is_easy_mean(sum, divisor, scale, trusted), V(0), V(1)).store(hard + j);
      any_hard = any_hard + V::load(hard + j);
    }
    if (any(any_hard > V(0))) {
      const C* row = fetch(0, a_ + i * depth_, depth_, exact_.get());
      for (int64_t j = 0; j < columns_; ++j) {
        if (hard[j] > 0) line_[j] = exact_mean(row, column(j), sums[j], i, divisor);
      }
    }
    write(problem_.type, line_, columns_, problem_.output[0], out);
  }

  OS_NOINLINE C exact_mean(const C* x, const C* w, C quick_sum, int64_t i, const V& divisor) {
    using Weighted = WeightedLogSumExp<V>;
    const Vectors<C> in{x, w, width, padded_depth_ / width};
    const V peak(largest_lane(largest_key<Weighted>(in)));
    if (peak.lane(0) == kHidden && quick_sum == 0) return kHidden;  // masks make many such entries
    const auto lanes = sum_terms<Weighted, false, C>(false, {{peak}}, in, Lookahead{});
    auto sums = Weighted::none();
    for (int lane = 0; lane < width; ++lane) sums = Weighted::merge(sums, spread_lane(lanes, lane));
    return log_of_hard_mean(peak, sums, row_shifts_.get()[i], divisor).lane(0);
  }

  OS_NOINLINE void finish_row(int64_t i, const C* sums, int64_t out) {
    const Shift<V> shift = row_shifts_.get()[i];
    const C trusted = smallest_trusted_sum<C>(depth_);
    V hard(0);
    for (int64_t j = 0; j < columns_; j += width) {
      const V sum = V::load(sums + j);
      log_of_product(sum, shift, column_shifts_[j / width]).store(line_ + j);
      hard = select((sum > V(trusted)) | lanes_from<C>(columns_ - j), hard, V(1));
    }
    if (sum_of_lanes(hard) > 0) {
      const C* row = fetch(0, a_ + i * depth_, depth_, exact_.get());
      for (int64_t j = 0; j < columns_; ++j) {
        if (!(sums[j] > trusted)) line_[j] = exact_entry(row, column(j));
      }
    }
    write(problem_.type, line_, columns_, problem_.output[0], out);
  }

  // Column j of B as an array. The block's columns are transposed when the first is asked for.
  const C* column(int64_t j) {
    C* columns = exact_.get() + 2 * padded_depth_;
    if (!has_columns_) {
      C room[kMaxColumns];
      for (int64_t k = 0; k < depth_; ++k) {
        const C* line = fetch(1, b_ + k * problem_.n, columns_, room);
        for (int64_t c = 0; c < columns_; ++c) columns[c * padded_depth_ + k] = line[c];
      }
      for (int64_t c = 0; c < columns_; ++c) {
        fill(columns + c * padded_depth_, depth_, padded_depth_, kHiddenInB);
      }
      has_columns_ = true;
    }
    return columns + j * padded_depth_;
  }

  OS_NOINLINE C exact_entry(const C* a, const C* b) {
    C* pairs = exact_.get() + padded_depth_;
    V peak(kHidden), any_nan(0);
    for (int64_t k = 0; k < depth_; k += width) {
      const V pair = V::load(a + k) + V::load(b + k);
      pair.store(pairs + k);
      peak = larger(pair, peak);
      any_nan = select(pair == pair, any_nan, pair);
    }
    const C top = largest_lane(peak);
    if (top == kHidden) return top + sum_of_lanes(any_nan);  // masks make many such entries
    const typename Row::Frame frame = Row::frame(V(top));
    const auto sums = sum_terms<Row, false, C>(
        false, frame, {pairs, pairs, width, padded_depth_ / width}, Lookahead{});
    return Row::finish(frame, {{V(sum_of_lanes(sums[0])), V(sum_of_lanes(sums[1]))}})[0].lane(0);
  }

  const Problem& problem_;
  const int64_t depth_, padded_depth_, stride_;
  int64_t a_, b_, columns_;  // where the block's rows and columns start, and its width
  bool has_columns_;
  std::conditional_t<Weights, WeightScale<V>, Shift<V>> column_shifts_[kMaxColumns / width];
  Scratch<Shift<V>> row_shifts_;
  Scratch<double> row_totals_;
  Scratch<C> panels_, sums_;
  Scratch<C> exact_;  // a row of A, its sums with a column of B, and the block's columns
  alignas(64) C strip_[kStripRows][kSliceDepth];
  alignas(64) C line_[kMaxColumns];
  static_assert(kMaxColumns >= kSliceDepth);
};

template <class C, bool Weights>
void run_product(const Problem& problem, const Pool& pool) {
  constexpr int64_t columns = ProductBlock<C, Weights>::kMaxColumns;
  const int64_t across = divide_up(problem.n, columns);
  // Every block takes the exponentials of its columns anew, so blocks are tall unless few.
  const int64_t tallest = problem.kept.count * across * divide_up(problem.m, 384) < 8 ? 96 : 384;
  const int64_t down = divide_up(problem.m, tallest), rows = divide_up(problem.m, down);
  const int64_t work =
      (rows + least(problem.n, columns)) * problem.k + rows * least(problem.n, columns);
  const int64_t blocks = problem.kept.count * down * across;
  for_ranges(pool, blocks, items_per_task(work), [&](int64_t begin, int64_t end) {
    ProductBlock<C, Weights> block(problem, rows);
    for (int64_t index = begin; index < end; ++index) {
      const int64_t first_row = index / across % down * rows;
      block.compute(index / across / down, first_row, least(rows, problem.m - first_row),
                    index % across * columns);
    }
  });
}

}  // namespace
}  // namespace onnx_stable
