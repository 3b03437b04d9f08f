// The arithmetic in this folder is written once over a lane type V: float or double on CUDA, and
// cpu::Vec on the CPU. This file holds the number formats and the scalar lanes' primitives.
// Nothing here branches on a value, and every fused multiply-add is spelled out.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "inline.h"

namespace onnx_stable {

template <class C>
struct Format;

template <>
struct Format<float> {
  static constexpr int fraction_bits = 23;
  static constexpr int bias = 127;
  static constexpr float infinity = __builtin_huge_valf();
  static constexpr float nan = __builtin_nanf("");
  static constexpr float largest = 0x1.fffffep127f;
  static constexpr float smallest_normal = 0x1p-126f;
  static constexpr float epsilon = 0x1p-23f;
  // Adding this rounds to an integer, and leaves that integer in the low bits.
  static constexpr float rounder = 0x1.8p23f;
  static constexpr float log2e = 0x1.715476p0f;
  // ln2_high is short, so that its product with any exponent we meet is exact.
  static constexpr float ln2_high = 0x1.62ep-1f;
  static constexpr float ln2_low = 0x1.0bfbe8p-15f;
};

template <>
struct Format<double> {
  static constexpr int fraction_bits = 52;
  static constexpr int bias = 1023;
  static constexpr double infinity = __builtin_huge_val();
  static constexpr double nan = __builtin_nan("");
  static constexpr double largest = 0x1.fffffffffffffp1023;
  static constexpr double smallest_normal = 0x1p-1022;
  static constexpr double epsilon = 0x1p-52;
  static constexpr double rounder = 0x1.8p52;
  static constexpr double log2e = 0x1.71547652b82fep0;
  static constexpr double ln2_high = 0x1.62e42feep-1;
  static constexpr double ln2_low = 0x1.a39ef35793c76p-33;
};

constexpr double kLn2 = 0x1.62e42fefa39efp-1;

template <class V>
struct Lane;

template <>
struct Lane<float> {
  using Real = float;
  using Bits = uint32_t;
  static constexpr bool fused = true;  // whether mul_add rounds only once
};

template <>
struct Lane<double> {
  using Real = double;
  using Bits = uint64_t;
  static constexpr bool fused = true;
};

template <class V>
using Real = typename Lane<V>::Real;
template <class V>
using Bits = typename Lane<V>::Bits;
template <class V>
using FormatOf = Format<Real<V>>;

template <class To, class From>
OS_INLINE To reinterpret(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

OS_INLINE uint32_t to_bits(float x) { return reinterpret<uint32_t>(x); }
OS_INLINE uint64_t to_bits(double x) { return reinterpret<uint64_t>(x); }
OS_INLINE float from_bits(uint32_t bits) { return reinterpret<float>(bits); }
OS_INLINE double from_bits(uint64_t bits) { return reinterpret<double>(bits); }
OS_INLINE float mul_add(float a, float b, float c) { return fmaf(a, b, c); }
OS_INLINE double mul_add(double a, double b, double c) { return fma(a, b, c); }
OS_INLINE float magnitude(float x) { return fabsf(x); }
OS_INLINE double magnitude(double x) { return fabs(x); }

template <class V>
OS_INLINE V select(bool condition, V a, V b) {
  return condition ? a : b;
}

// Both return `b` when either is NaN. Callers order the arguments to keep a NaN or to skip it.
template <class V>
OS_INLINE V larger(V a, V b) {
  return select(a > b, a, b);
}

template <class V>
OS_INLINE V smaller(V a, V b) {
  return select(a < b, a, b);
}

template <class V>
OS_INLINE V clamp(V x, V low, V high) {
  return smaller(high, larger(low, x));
}

template <class V>
OS_INLINE auto is_finite(V x) {
  return magnitude(x) < V(FormatOf<V>::infinity);
}

// What `sum = a + b` lost to rounding, exactly.
template <class V>
OS_INLINE V addition_error(V a, V b, V sum) {
  const V from_b = sum - a;
  return (a - (sum - from_b)) + (b - from_b);
}

// first + x * (rest[0] + x * ...)
template <class V, class... Rest>
OS_INLINE V polynomial([[maybe_unused]] V x, Real<V> first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return V(first);
  } else {
    return mul_add(polynomial(x, rest...), x, V(first));
  }
}

}  // namespace onnx_stable
