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

template <class T>
OS_INLINE Register<T> load_register(const T* from) {
  Register<T> value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
OS_INLINE void store_register(Register<T> value, T* to) {
  memcpy(to, &value, sizeof value);
}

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
  // Spelled out, because GCC copies a plain struct 16 bytes at a time and stalls on reading it
  // back.
  OS_INLINE Vec(const Vec& other) : low(other.low), high(other.high) {}
  OS_INLINE Vec& operator=(const Vec& other) {
    low = other.low;
    high = other.high;
    return *this;
  }
  OS_INLINE Vec(Register<T> first, Register<T> second) : low(first), high(second) {}
  OS_INLINE explicit Vec(T value) : low(value - Register<T>{}), high(low) {}

  static OS_INLINE Vec load(const T* from) {
    return {load_register(from), load_register(from + half)};
  }

  OS_INLINE void store(T* to) const {
    store_register(low, to);
    store_register(high, to + half);
  }

  OS_INLINE T lane(int64_t i) const {
    T value;
    memcpy(&value, reinterpret_cast<const char*>(this) + i * sizeof(T), sizeof value);
    return value;
  }

  template <class U>
  OS_INLINE Vec<U> as() const {
    return {(Register<U>)low, (Register<U>)high};
  }

  OS_INLINE Vec operator-() const { return {-low, -high}; }
  OS_INLINE Vec operator<<(int bits) const { return {low << bits, high << bits}; }
  OS_INLINE Vec operator>>(int bits) const { return {low >> bits, high >> bits}; }

#define OS_ARITHMETIC(op)                             \
  OS_INLINE Vec operator op(const Vec& other) const { \
    return {low op other.low, high op other.high};    \
  }
#define OS_COMPARISON(op)                                                                  \
  OS_INLINE Mask operator op(const Vec& other) const {                                     \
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

#if defined(__FMA__) || defined(__aarch64__)
constexpr bool kFused = true;
#else
constexpr bool kFused = false;
#endif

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
#define OS_EXTREME(name, C, instruction)                                             \
  OS_INLINE Vec<C> name(Vec<C> a, Vec<C> b) {                                        \
    return {OS_X86(instruction)(a.low, b.low), OS_X86(instruction)(a.high, b.high)}; \
  }
OS_EXTREME(larger, float, max_ps)
OS_EXTREME(larger, double, max_pd)
OS_EXTREME(smaller, float, min_ps)
OS_EXTREME(smaller, double, min_pd)
#undef OS_EXTREME
#endif

template <class T>
OS_INLINE bool any(const Vec<T>& mask) {
  const auto words = (Register<uint64_t>)(mask.low | mask.high);
  uint64_t all = 0;
  for (int i = 0; i < kRegisterBytes / 8; ++i) all |= words[i];
  return all != 0;
}

// Lane i of the result is lane Pattern::source(i) of a followed by b.
template <class Pattern, class T, int... I>
OS_INLINE Register<T> shuffle(Register<T> a, Register<T> b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(I, sizeof...(I))...);
#else
  using Indices = Register<typename Vec<T>::Signed>;
  constexpr Indices indices = {Pattern::source(I, sizeof...(I))...};
  return __builtin_shuffle(a, b, indices);
#endif
}

template <class Pattern, class T>
OS_INLINE Register<T> shuffle(Register<T> a, Register<T> b) {
  return shuffle<Pattern, T>(a, b, std::make_integer_sequence<int, Vec<T>::half>());
}

template <int First>
struct EveryOther {
  static constexpr int source(int i, int) { return First + 2 * i; }
};

// Lanes First, First + 2, ... of a followed by b.
template <int First, class T>
OS_INLINE Vec<T> alternate(const Vec<T>& a, const Vec<T>& b) {
  return {shuffle<EveryOther<First>, T>(a.low, a.high),
          shuffle<EveryOther<First>, T>(b.low, b.high)};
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
  static constexpr bool fused = kFused;
};

}  // namespace onnx_stable
