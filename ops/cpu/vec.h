// The CPU's lane type, on the vector extensions of GCC and Clang. Everything that kernels.cpp
// includes from this folder is in an unnamed namespace, private to one instruction set.
#pragma once

#include <type_traits>
#include <utility>

#include "math/lane.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define OS_NOINLINE __attribute__((noinline))

namespace onnx_stable {
namespace {

#if defined(__AVX512F__)
constexpr int kRegisterBytes = 64;
#define OS_X86(name) _mm512_##name
#elif defined(__AVX2__)
constexpr int kRegisterBytes = 32;
#define OS_X86(name) _mm256_##name
#elif defined(__x86_64__)
constexpr int kRegisterBytes = 16;
#define OS_X86(name) _mm_##name
#else
constexpr int kRegisterBytes = 16;
#endif

template <class T, int Bytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
};

template <class T, int Bytes = kRegisterBytes>
using Register = typename VectorOf<T, Bytes>::type;

// Two registers, so that two chains of dependent instructions are always in flight.
template <class T>
struct Vec {
  using Unsigned = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  using Signed = std::make_signed_t<Unsigned>;
  using Mask = Vec<Signed>;
  static constexpr int half = kRegisterBytes / sizeof(T);
  static constexpr int width = 2 * half;

  Register<T> low, high;

  Vec() = default;
  OS_INLINE Vec(Register<T> first, Register<T> second) : low(first), high(second) {}
  OS_INLINE explicit Vec(T value) : low(value - Register<T>{}), high(low) {}

  static OS_INLINE Vec load(const T* from) {
    Register<T> first, second;
    memcpy(&first, from, sizeof first);
    memcpy(&second, from + half, sizeof second);
    return {first, second};
  }

  OS_INLINE void store(T* to) const {
    const Register<T> first = low, second = high;
    memcpy(to, &first, sizeof first);
    memcpy(to + half, &second, sizeof second);
  }

  OS_INLINE T lane(int64_t i) const { return i < half ? low[i] : high[i - half]; }

  template <class U>
  OS_INLINE Vec<U> as() const {
    return {(Register<U>)low, (Register<U>)high};
  }

  OS_INLINE Vec operator-() const { return {-low, -high}; }
  OS_INLINE Vec operator<<(int bits) const { return {low << bits, high << bits}; }
  OS_INLINE Vec operator>>(int bits) const { return {low >> bits, high >> bits}; }

#define OS_ARITHMETIC(op) \
  OS_INLINE Vec operator op(const Vec& other) const { return {low op other.low, high op other.high}; }
#define OS_COMPARISON(op)                                                                   \
  OS_INLINE Mask operator op(const Vec& other) const {                                      \
    return {(Register<Signed>)(low op other.low), (Register<Signed>)(high op other.high)}; \
  }
  OS_ARITHMETIC(+)
  OS_ARITHMETIC(-)
  OS_ARITHMETIC(*)
  OS_ARITHMETIC(/)
  OS_ARITHMETIC(&)
  OS_ARITHMETIC(|)
  OS_COMPARISON(<)
  OS_COMPARISON(>)
  OS_COMPARISON(==)
#undef OS_ARITHMETIC
#undef OS_COMPARISON
};

template <class C>
OS_INLINE auto to_bits(const Vec<C>& x) {
  return x.template as<typename Vec<C>::Unsigned>();
}

OS_INLINE Vec<float> from_bits(const Vec<uint32_t>& bits) { return bits.as<float>(); }
OS_INLINE Vec<double> from_bits(const Vec<uint64_t>& bits) { return bits.as<double>(); }

template <class C>
OS_INLINE Vec<C> magnitude(const Vec<C>& x) {
  using Unsigned = typename Vec<C>::Unsigned;
  return from_bits(to_bits(x) & Vec<Unsigned>(~Unsigned(0) >> 1));
}

template <class T>
OS_INLINE Vec<T> select(const typename Vec<T>::Mask& mask, const Vec<T>& a, const Vec<T>& b) {
  return {mask.low ? a.low : b.low, mask.high ? a.high : b.high};
}

#if defined(__FMA__)
#define OS_FUSED(a, b, c, x86, arm) OS_X86(x86)(a, b, c)
#elif defined(__aarch64__)
#define OS_FUSED(a, b, c, x86, arm) arm(c, a, b)
#else
#define OS_FUSED(a, b, c, x86, arm) (a * b + c)  // the error bounds allow for the second rounding
#endif

OS_INLINE Vec<float> mul_add(const Vec<float>& a, const Vec<float>& b, const Vec<float>& c) {
  return {OS_FUSED(a.low, b.low, c.low, fmadd_ps, vfmaq_f32),
          OS_FUSED(a.high, b.high, c.high, fmadd_ps, vfmaq_f32)};
}

OS_INLINE Vec<double> mul_add(const Vec<double>& a, const Vec<double>& b, const Vec<double>& c) {
  return {OS_FUSED(a.low, b.low, c.low, fmadd_pd, vfmaq_f64),
          OS_FUSED(a.high, b.high, c.high, fmadd_pd, vfmaq_f64)};
}
#undef OS_FUSED

#ifdef OS_X86
// These instructions treat NaN as lane.h asks, but GCC does not find them from a select.
#define OS_EXTREME(name, C, instruction)                                           \
  OS_INLINE Vec<C> name(Vec<C> a, Vec<C> b) {                                      \
    return {OS_X86(instruction)(a.low, b.low), OS_X86(instruction)(a.high, b.high)}; \
  }
OS_EXTREME(larger, float, max_ps)
OS_EXTREME(larger, double, max_pd)
OS_EXTREME(smaller, float, min_ps)
OS_EXTREME(smaller, double, min_pd)
#undef OS_EXTREME
#endif

// Lanes First, First + 2, ... of a followed by b.
template <int First, class T, int... I>
OS_INLINE Register<T> alternate(Register<T> a, Register<T> b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (First + 2 * I)...);
#else
  return __builtin_shuffle(a, b, Register<typename Vec<T>::Signed>{(First + 2 * I)...});
#endif
}

template <int First, class T>
OS_INLINE Vec<T> alternate(const Vec<T>& a, const Vec<T>& b) {
  constexpr std::make_integer_sequence<int, Vec<T>::half> lanes;
  return {alternate<First, T>(a.low, a.high, lanes), alternate<First, T>(b.low, b.high, lanes)};
}

// The lanes from `first` on.
template <class C>
OS_INLINE typename Vec<C>::Mask lanes_from(int64_t first) {
  static constexpr C index[32] = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                                  16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31};
  return Vec<C>::load(index) > Vec<C>(C(first - 1));
}

// For a vector that is reduced rarely enough for speed not to matter.
template <class C>
OS_INLINE C largest_lane(const Vec<C>& x) {
  C largest = x.lane(0);
  for (int i = 1; i < Vec<C>::width; ++i) largest = x.lane(i) > largest ? x.lane(i) : largest;
  return largest;
}

template <class C>
OS_INLINE C sum_of_lanes(const Vec<C>& x) {
  const Register<C> pairs = x.low + x.high;
  C sum = 0;
  for (int i = 0; i < Vec<C>::half; ++i) sum += pairs[i];
  return sum;
}

}  // namespace

template <class C>
struct Lane<Vec<C>> {
  using Real = C;
  using Bits = Vec<typename Vec<C>::Unsigned>;
};

}  // namespace onnx_stable
