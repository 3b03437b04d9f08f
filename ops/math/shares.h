// w exp(x) / sum(w exp(x)), in the steps of math/rows.h.
#pragma once

#include "math/rows.h"

namespace onnx_stable {

// The row's peak is of x + log|w|, roughly, so a weight can make up for a low x across the whole
// range of the type. As in Shift, a moderate peak is taken out of the exponent field.
template <class V>
struct WeightedSoftmax : RowSteps<V> {
  using F = FormatOf<V>;
  static constexpr int inputs = 2;
  static constexpr bool has_peak = true;
  static constexpr bool emits = true, emits_shares = true;
  static constexpr Real<V> padding = -F::infinity;
  // A frame ends with the row's peak, and a result with its sum.
  enum { base, floor, ceiling, rounder, last };
  static constexpr int usually_zero = base;
  using Frame = Tuple<V, 5>;
  using Result = Frame;
  using Sums = Tuple<V, 2>;

  static OS_INLINE V key(V x, V w) {
    const V size = magnitude(w), level = mul_add(exponent_of(size), V(kLn2), x);
    return select(size == V(F::infinity), size, select(size == V(0), V(-F::infinity), level));
  }

  // For terms w exp(x - offset) / 2^exponent.
  static OS_INLINE Frame scaled_by(V offset, V exponent, V last_part) {
    const V lowest = exponent - V(2 * F::bias), highest = exponent + V(2 * F::bias);
    return {{offset, lowest * V(kLn2), highest * V(kLn2), V(F::rounder) - lowest, last_part}};
  }

  static OS_INLINE Frame frame(V peak) {
    const auto moderate = magnitude(peak) < V(4 * F::bias + 4);
    const V n = reduce(select(moderate, peak, V(0)), V(F::rounder)).n;
    // Room below for a subnormal weight, unless the peak is too coarse to say how large that is.
    const V headroom = select(magnitude(peak) < V(128 / F::epsilon), V(F::fraction_bits + 1), V(0));
    return scaled_by(select(moderate, V(0), clamp(peak, V(-F::largest), V(F::largest))),
                     n - headroom, peak);
  }

  static OS_INLINE V term(const Frame& scale, V x, V w) {
    const auto parts = reduce(clamp(x - scale[base], scale[floor], scale[ceiling]), scale[rounder]);
    return split_exp(parts).times(w);
  }

  static OS_INLINE V addend(const Frame& scale, V x, V w) {
    return term(scale, x, clamp(w, V(-F::largest), V(F::largest)));  // no 0 * inf
  }

  static OS_INLINE void add(Sums& sums, const Frame& scale, V x, V w) {
    SumOfTerms<V>::add(sums, {}, addend(scale, x, w), w);
  }

  // Is the row's sum out of range, so that emit() takes other terms than were added?
  static OS_INLINE auto is_rescaled(const Frame& scale, const Result& row) {
    return select(is_finite(row[last]), magnitude(row[rounder] - scale[rounder]), V(1)) > V(0);
  }

  static OS_INLINE Result finish(const Frame& scale, const Sums& sums) {
    const auto fits = is_finite(sums[0]);
    const V exponent = (V(F::rounder + 2 * F::bias) - scale[rounder]) + select(fits, V(0), V(40));
    Result row = scaled_by(scale[base], exponent, select(fits, sums[0], sums[1]));
    // As inf / inf, an infinite term gives NaN in its place, and 0 elsewhere.
    const auto infinite = scale[last] == V(F::infinity);
    row[ceiling] = select(infinite, scale[last], row[ceiling]);
    row[last] = select(infinite, select(row[last] == row[last], scale[last], row[last]), row[last]);
    return row;
  }

  static OS_INLINE V emit(const Result& row, V x, V w) { return term(row, x, w) / row[last]; }
};

}  // namespace onnx_stable
