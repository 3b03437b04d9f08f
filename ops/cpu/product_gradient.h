// LogMatMulExpGrad; math/products.h has the method. B is held transposed, which makes the two
// operands alike: each is a list of lines of length k, and an entry pairs one line of each.
#pragma once

#include "cpu/multiply.h"
#include "cpu/tasks.h"
#include "cpu/transfer.h"
#include "math/products.h"

namespace onnx_stable {
namespace {

class ProductGradient {
 public:
  ProductGradient(const Problem& problem, const Pool& pool)
      : problem_(problem),
        pool_(pool),
        lines_{problem.m, problem.n},
        stride_(round_up(problem.k, width)),
        ratio_stride_(round_up(problem.n, width)),
        memory_(2 * (problem.m + problem.n) * stride_ + problem.m * ratio_stride_),
        hard_memory_(problem.m * problem.n),
        flag_memory_(problem.m),
        hard_(hard_memory_.get()),
        row_is_hard_(flag_memory_.get()) {
    double* next = memory_.get();
    for (int side = 0; side < 2; ++side) {
      values_[side] = next;
      terms_[side] = next + lines_[side] * stride_;
      next += 2 * lines_[side] * stride_;
    }
    ratios_ = next;
  }

  void compute(int64_t matrix) {
    matrix_ = matrix;
    for (int side = 0; side < 2; ++side) {
      for_ranges(pool_, lines_[side], kBlock, [&](int64_t i, int64_t end) { load(side, i, end); });
    }
    for_ranges(pool_, problem_.m, kBlock, [&](int64_t i, int64_t end) { take_ratios(i, end); });
    for (int side = 0; side < 2; ++side) {
      if (!problem_.output[side]) continue;
      for_ranges(pool_, lines_[side], kBlock,
                 [&](int64_t i, int64_t end) { pass_back(side, i, end); });
    }
  }

 private:
  using V = Vec<double>;
  static constexpr int64_t width = V::width;
  static constexpr int64_t kBlock = 96;  // lines per task
  static constexpr double kHidden = -Format<double>::infinity;

  double* line(int side, int64_t i) const { return values_[side] + i * stride_; }

  template <class Value>
  double largest_of(Value value) const {
    V peak(kHidden);
    for (int64_t k = 0; k < stride_; k += width) peak = larger(value(k), peak);
    return largest_lane(peak);
  }

  void load(int side, int64_t begin, int64_t end) const {
    const int64_t depth = problem_.k;
    const int64_t base = problem_.kept.offset(side, matrix_) * lines_[side] * depth;
    if (side == 0) {
      for (int64_t i = begin; i < end; ++i) {
        read(problem_.type, problem_.input[1], base + i * depth, depth, line(0, i));
      }
    } else {
      double staged[kBlock];
      for (int64_t k = 0; k < depth; ++k) {
        read(problem_.type, problem_.input[2], base + k * problem_.n + begin, end - begin, staged);
        for (int64_t j = begin; j < end; ++j) line(1, j)[k] = staged[j - begin];
      }
    }
    for (int64_t i = begin; i < end; ++i) {
      double* x = line(side, i);
      fill(x, depth, stride_, kHidden);
      const double peak = largest_of([&](int64_t k) { return V::load(x + k); });
      const Shift<V> shift = shift_for(V(peak), kGradientHeadroom);
      for (int64_t k = 0; k < stride_; k += width) {
        const V term = has_gradient_terms(peak) ? shift.term(V::load(x + k)) : V(0);
        term.store(terms_[side] + i * stride_ + k);
      }
    }
  }

  HardEntry hard_entry(const double* a, const double* b, double g) const {
    HardEntry entry{0, 0, 1};
    entry.top = largest_of([&](int64_t k) { return half_sum(V::load(a + k), V::load(b + k)); });
    entry.peak = largest_of(
        [&](int64_t k) { return pair_offset(V::load(a + k), V::load(b + k), V(entry.top)); });
    V sum(0);
    for (int64_t k = 0; k < stride_; k += width)
      sum = sum + entry.share(V::load(a + k), V::load(b + k));
    entry.weigh(g, sum_of_lanes(sum));
    return entry;
  }

  void take_ratios(int64_t begin, int64_t end) const {
    const int64_t n = problem_.n;
    multiply<double>({terms_[0] + begin * stride_, stride_, 1}, {terms_[1], 1, stride_},
                     end - begin, problem_.k, n, ratios_ + begin * ratio_stride_, ratio_stride_);
    Scratch<double> upstream(n);
    double* g = upstream.get();
    for (int64_t i = begin; i < end; ++i) {
      read(problem_.type, problem_.input[0], (matrix_ * problem_.m + i) * n, n, g);
      double* ratios = ratios_ + i * ratio_stride_;
      row_is_hard_[i] = false;
      for (int64_t j = 0; j < n; ++j) {
        const bool easy = is_easy_gradient(g[j], ratios[j]);
        ratios[j] = easy ? g[j] / ratios[j] : 0;
        if (easy || g[j] == 0) continue;
        if (!row_is_hard_[i]) fill(hard_ + i * n, 0, n, HardEntry{});
        row_is_hard_[i] = true;
        hard_[i * n + j] = hard_entry(line(0, i), line(1, j), g[j]);
      }
    }
  }

  void add_hard_entries(int side, int64_t own, double* gradient) const {
    for (int64_t other = 0; other < lines_[1 - side]; ++other) {
      const int64_t i = side == 0 ? own : other, j = side == 0 ? other : own;
      if (!row_is_hard_[i] || hard_[i * problem_.n + j].scale == 0) continue;
      const HardEntry entry = hard_[i * problem_.n + j];
      for (int64_t k = 0; k < stride_; k += width) {
        const V share = entry.share(V::load(line(0, i) + k), V::load(line(1, j) + k));
        (V::load(gradient + k) + share).store(gradient + k);
      }
    }
  }

  void pass_back(int side, int64_t begin, int64_t end) const {
    const int64_t depth = problem_.k, count = end - begin, others = lines_[1 - side];
    Scratch<double> memory(count * stride_);
    double* gradients = memory.get();
    if (others == 0) {
      fill(gradients, 0, count * stride_, 0.0);
    } else {
      const MatrixView<double> ratios =
          side == 0 ? MatrixView<double>{ratios_ + begin * ratio_stride_, ratio_stride_, 1}
                    : MatrixView<double>{ratios_ + begin, 1, ratio_stride_};
      multiply<double>(ratios, {terms_[1 - side], stride_, 1}, count, others, depth, gradients,
                       stride_);
      const double* terms = terms_[side] + begin * stride_;
      for (int64_t at = 0; at < count * stride_; at += width) {
        (V::load(gradients + at) * V::load(terms + at)).store(gradients + at);
      }
      for (int64_t i = 0; i < count; ++i)
        add_hard_entries(side, begin + i, gradients + i * stride_);
    }

    const int64_t base = matrix_ * lines_[side] * depth;
    if (side == 0) {
      for (int64_t i = 0; i < count; ++i) {
        write(problem_.type, gradients + i * stride_, depth, problem_.output[0],
              base + (begin + i) * depth);
      }
    } else {
      double staged[kBlock];
      for (int64_t k = 0; k < depth; ++k) {
        for (int64_t j = 0; j < count; ++j) staged[j] = gradients[j * stride_ + k];
        write(problem_.type, staged, count, problem_.output[1], base + k * problem_.n + begin);
      }
    }
  }

  const Problem& problem_;
  const Pool pool_;
  const int64_t lines_[2], stride_, ratio_stride_;
  Scratch<double> memory_;
  Scratch<HardEntry> hard_memory_;  // only the rows with a hard entry are ever touched
  Scratch<bool> flag_memory_;
  HardEntry* const hard_;
  bool* const row_is_hard_;
  double *values_[2], *terms_[2], *ratios_;
  int64_t matrix_;
};

void run_product_gradient(const Problem& problem, const Pool& pool) {
  const int64_t work = (problem.m + problem.n) * problem.k + problem.m * problem.n;
  // Threads share one large matrix, and take small ones whole.
  const bool share_matrices = problem.kept.count < 8 || work > 16 * kElementsPerTask;
  const int64_t step = share_matrices ? problem.kept.count : items_per_task(work);
  for_ranges(pool, problem.kept.count, step, [&](int64_t begin, int64_t end) {
    ProductGradient gradient(problem, share_matrices ? pool : Pool{});
    for (int64_t matrix = begin; matrix < end; ++matrix) gradient.compute(matrix);
  });
}

}  // namespace
}  // namespace onnx_stable
