// The ops that reduce along axes. A "row" is the elements of one reduction, wherever they lie.
// Each op is a set of steps, which the CPU and CUDA traversals call in this order:
//
//   key(a, b)               the row's peak is the largest key, NaN aside (only if `has_peak`)
//   frame(peak)             what the other steps need to know of the peak
//   add(sums, frame, a, b)  starting from none(); merge() joins the sums of two parts of a row
//   finish(frame, sums)     two values: the row's outputs, or what emit() needs
//   emit(result, a, b)      one output per element (only if `emits`)
//
// An element (padding, 0) changes nothing, so a traversal may fill up a vector with it.
//
// The worst float32 errors with AVX-512 in four million rows of two (benchmarks/worst_errors.py),
// in ULP of the larger term where the result cancels. docs/custom-ops.md has bounds for any row.
//
//   LogSumExp          4.47 at x = [-1.0970565, -0.5804227]
//   LogSoftmax         6.58 at x = [19.06027, -46.14821]
//   WeightedLogSumExp  2.23 at x = [-0.260378, -1.1432736], w = [0.08439072, -0.6310881]
//   SoftmaxGrad        2.75 at g = [19.144962, -0.33277407], p = [0.99999696, 3.0582726e-06]
//   LogSoftmaxGrad     2.55 at g = [0.14468426, 1.0774869], y = [-0.29273316, -1.3712924]
#pragma once

#include "math/exp_log.h"

namespace onnx_stable {

template <class V, int N>
struct Tuple {
  static constexpr int size = N;
  V at[N];

  OS_INLINE V& operator[](int i) { return at[i]; }
  OS_INLINE const V& operator[](int i) const { return at[i]; }
};

// The defaults: no peak, and two sums that simply add.
template <class V>
struct RowSteps {
  using Frame = Tuple<V, 1>;
  using Sums = Tuple<V, 2>;
  using Result = Tuple<V, 2>;
  static constexpr int usually_zero = -1;  // a part of the frame worth a loop that does without it
  static constexpr bool emits_shares = false;  // of the sum, so that its terms are worth keeping

  static OS_INLINE V key(V a, V) { return a; }
  static OS_INLINE Frame frame(V peak) { return {{peak}}; }
  static OS_INLINE Sums none() { return {{V(0), V(0)}}; }
  static OS_INLINE Sums merge(const Sums& a, const Sums& b) { return {{a[0] + b[0], a[1] + b[1]}}; }
};

// Adds terms that have been computed. The second sum is in units of 2^40, for a row in which the
// first overflows.
template <class V>
struct SumOfTerms : RowSteps<V> {
  static constexpr int inputs = 1;
  static constexpr bool has_peak = false, emits = false;

  static OS_INLINE void add(Tuple<V, 2>& sums, const Tuple<V, 1>&, V term, V) {
    sums[0] = sums[0] + term;
    sums[1] = mul_add(term, V(0x1p-40), sums[1]);
  }
};

// log(sum(exp(x))) = peak + log1p(sum(exp(x - peak)) over the others). Leaving the peak's own 1
// out of the sum is what gives a confident winner -2e-9 rather than 0.
template <class V>
struct ExpSumSteps : RowSteps<V> {
  static constexpr int inputs = 1;
  static constexpr bool has_peak = true;
  static constexpr int usually_zero = 1;
  static constexpr Real<V> padding = -FormatOf<V>::infinity;
  using Frame = Tuple<V, 4>;  // the peak and its Shift
  using Sums = Tuple<V, 2>;   // of all terms, and of those below the peak

  static OS_INLINE Frame frame(V peak) {
    const Shift<V> shift = shift_for(peak);
    return {{peak, shift.base, shift.floor, shift.rounder}};
  }

  static OS_INLINE QuickExp<V> term(const Frame& frame, V x) {
    return Shift<V>{frame[1], frame[2], frame[3]}.quick_term(x);
  }

  static OS_INLINE void add(Sums& sums, const Frame& frame, V x, V) {
    const QuickExp<V> e = term(frame, x);
    sums[0] = mul_add(e.fraction, e.power, sums[0]);
    sums[1] = mul_add(select(x == frame[0], V(0), e.fraction), e.power, sums[1]);
  }

  // The sum of the other terms, over the peak's.
  static OS_INLINE V others(const Frame& frame, const Sums& sums) {
    const QuickExp<V> e = term(frame, frame[0]);
    const V top = e.fraction * e.power, rounder(FormatOf<V>::rounder);
    // The two sums differ by the number of elements that tie for the peak.
    const V ties = ((sums[0] - sums[1]) / top + rounder) - rounder;
    const V ratio = sums[1] / top + (ties - V(1));
    // An infinite peak decides the result alone, unless the row holds a NaN.
    return select(is_finite(frame[0]), ratio, sums[1] * V(0));
  }

  // The row's log-sum-exp less its peak. The second term keeps a NaN.
  static OS_INLINE V excess(V others) { return finite_log1p(others) + others * V(0); }
};

template <class V>
struct LogSumExp : ExpSumSteps<V> {
  static constexpr bool emits = false;

  static OS_INLINE Tuple<V, 2> result(V peak, V others) {
    return {{peak + ExpSumSteps<V>::excess(others), V(0)}};
  }

  static OS_INLINE Tuple<V, 2> finish(const Tuple<V, 4>& frame, const Tuple<V, 2>& sums) {
    return result(frame[0], ExpSumSteps<V>::others(frame, sums));
  }
};

template <class V>
struct LogSoftmax : ExpSumSteps<V> {
  static constexpr bool emits = true;

  static OS_INLINE Tuple<V, 2> result(V peak, V others) {
    return {{peak, ExpSumSteps<V>::excess(others)}};
  }

  static OS_INLINE Tuple<V, 2> finish(const Tuple<V, 4>& frame, const Tuple<V, 2>& sums) {
    return result(frame[0], ExpSumSteps<V>::others(frame, sums));
  }

  static OS_INLINE V emit(const Tuple<V, 2>& row, V x, V) { return (x - row[0]) - row[1]; }
};

// log|sum(w exp(x))| and the sum's sign. A weight can make up for a low x across the whole range
// of the type, so the sums carry their own exponent.
template <class V>
struct WeightedLogSumExp : RowSteps<V> {
  using F = FormatOf<V>;
  static constexpr int inputs = 2;
  static constexpr bool has_peak = true;
  static constexpr bool emits = false;
  static constexpr Real<V> padding = -F::infinity;
  // The sum is 2^exponent (whole + rest) + not_finite. Near the peak a term is w + w expm1(x -
  // peak) and `whole` takes the w, so that exp(a) - exp(b) stays accurate when a is close to b.
  enum { exponent, whole, rest, not_finite };
  using Sums = Tuple<V, 4>;

  static OS_INLINE V key(V x, V w) { return select(w == V(0), V(-F::infinity), x); }
  static OS_INLINE Sums none() { return {{V(-F::largest), V(0), V(0), V(0)}}; }

  static OS_INLINE Sums merge(const Sums& a, const Sums& b) {
    const V top = larger(a[exponent], b[exponent]);
    const V of_a = power_of_two(a[exponent] - top), of_b = power_of_two(b[exponent] - top);
    return {{top, a[whole] * of_a + b[whole] * of_b, a[rest] * of_a + b[rest] * of_b,
             a[not_finite] + b[not_finite]}};
  }

  static OS_INLINE void add(Sums& sums, const Tuple<V, 1>& peak, V x, V w) {
    const V gap = x - peak[0];
    // Beyond this gap no ratio of two weights can bring a term back. NaN fails the test too.
    const auto counts = (gap > V(-3 * F::bias * kLn2)) & (magnitude(w) > V(0)) & is_finite(w);
    const Reduced<V> parts = reduce(gap, V(F::rounder));
    const V excess = small_expm1(parts.r + addition_error(x, -peak[0], gap));

    const auto subnormal = magnitude(w) < V(F::smallest_normal);
    const V normal = w * select(subnormal, V(0x1p64), V(1));
    const Bits<V> exponent_bits = to_bits(normal) & to_bits(V(F::infinity));
    const V fraction = from_bits(to_bits(normal) - exponent_bits + to_bits(V(1)));
    const V power = exponent_of(magnitude(normal)) - select(subnormal, V(64), V(0));

    const auto near = parts.n == V(0);
    const V remainder = mul_add(fraction, excess, select(near, V(0), fraction));
    // Stands in for exp(x) where only its being zero, finite, infinite or NaN matters.
    const V plain = w * select(is_finite(x), V(1), larger(V(0), x));
    sums = merge(sums, {{select(counts, parts.n + power, V(-F::largest)),
                         select(counts & near, fraction, V(0)), select(counts, remainder, V(0)),
                         select(is_finite(plain), V(0), plain)}});
  }

  static OS_INLINE Tuple<V, 2> finish(const Tuple<V, 1>& peak, const Sums& sums) {
    const V sum = sums[whole] + sums[rest];
    const V lost = addition_error(sums[whole], sums[rest], sum) / sum;
    // After cancellation the sum may be subnormal.
    const V logarithm =
        scaled_log(magnitude(sum) * V(0x1p64), sums[exponent] - V(64), peak[0], lost);
    const auto ordinary = sums[not_finite] == V(0);
    const V total = select(ordinary, sum, sums[not_finite]);
    return {{select(ordinary, select(sum == V(0), V(-F::infinity), logarithm), magnitude(total)),
             select(total > V(0), V(1), select(total < V(0), V(-1), total))}};
  }
};

// p (g - sum(g p)), with g halved so that the difference cannot overflow.
template <class V>
struct SoftmaxGrad : RowSteps<V> {
  static constexpr int inputs = 2;
  static constexpr bool has_peak = false;
  static constexpr bool emits = true;
  static constexpr Real<V> padding = 0;

  static OS_INLINE void add(Tuple<V, 2>& sums, const Tuple<V, 1>&, V g, V p) {
    sums[0] = mul_add(g * V(0.5), p, sums[0]);
  }

  static OS_INLINE Tuple<V, 2> finish(const Tuple<V, 1>&, const Tuple<V, 2>& sums) { return sums; }

  static OS_INLINE V emit(const Tuple<V, 2>& row, V g, V p) {
    return (p + p) * (g * V(0.5) - row[0]);
  }
};

// g - exp(y) sum(g)
template <class V>
struct LogSoftmaxGrad : SumOfTerms<V> {
  using F = FormatOf<V>;
  static constexpr int inputs = 2;
  static constexpr bool has_peak = false;
  static constexpr bool emits = true;
  static constexpr Real<V> padding = 0;

  // The sum and its unit.
  static OS_INLINE Tuple<V, 2> finish(const Tuple<V, 1>&, const Tuple<V, 2>& sums) {
    const auto fits = magnitude(sums[0]) < V(F::largest * F::epsilon / 8);
    return {{select(fits, sums[0], sums[1]), select(fits, V(1), V(0x1p40))}};
  }

  // exp(y) = 2^n (1 + excess). Subtracting 2^n sum(g) first keeps the small gradient of a
  // confident winner, for which exp(y) would round to 1.
  static OS_INLINE V emit(const Tuple<V, 2>& row, V g, V y) {
    const SplitExp<V> e = split_exp(smaller(V(2 * F::bias * kLn2), y));
    const V share = (-row[0] * e.first) * e.second;
    const V per_unit = from_bits(to_bits(V(1)) + to_bits(V(1)) - to_bits(row[1]));
    // An infinite share needs no correction, and inf * excess could cancel it into NaN.
    const V finite_share = select(magnitude(share) < V(F::largest), share, V(0));
    return mul_add(finite_share, e.excess, mul_add(g, per_unit, share)) * row[1];
  }
};

}  // namespace onnx_stable
