// Four registers as one lane type. A function of exp and log is one long chain of dependent
// instructions, and two such chains keep only half of the processor's arithmetic busy.
#pragma once

#include "cpu/vec.h"

namespace onnx_stable {
namespace {

template <class T>
struct WideVec {
  using Mask = WideVec<typename Vec<T>::Signed>;
  static constexpr int width = 2 * Vec<T>::width;

  Vec<T> low, high;

  WideVec() = default;
  OS_INLINE WideVec(const Vec<T>& first, const Vec<T>& second) : low(first), high(second) {}
  OS_INLINE explicit WideVec(T value) : low(value), high(low) {}

  static OS_INLINE WideVec load(const T* from) {
    return {Vec<T>::load(from), Vec<T>::load(from + Vec<T>::width)};
  }

  OS_INLINE void store(T* to) const {
    low.store(to);
    high.store(to + Vec<T>::width);
  }

  OS_INLINE WideVec operator-() const { return {-low, -high}; }
  OS_INLINE WideVec operator<<(int bits) const { return {low << bits, high << bits}; }
  OS_INLINE WideVec operator>>(int bits) const { return {low >> bits, high >> bits}; }

#define OS_OPERATOR(Result, op)                              \
  OS_INLINE Result operator op(const WideVec& other) const { \
    return {low op other.low, high op other.high};           \
  }
  OS_OPERATOR(WideVec, +)
  OS_OPERATOR(WideVec, -)
  OS_OPERATOR(WideVec, *)
  OS_OPERATOR(WideVec, /)
  OS_OPERATOR(WideVec, &)
  OS_OPERATOR(WideVec, |)
  OS_OPERATOR(Mask, <)
  OS_OPERATOR(Mask, >)
  OS_OPERATOR(Mask, ==)
#undef OS_OPERATOR
};

template <class T>
OS_INLINE WideVec<T> joined(const Vec<T>& low, const Vec<T>& high) {
  return {low, high};
}

#define OS_BY_HALVES(name)                          \
  template <class... T>                             \
  OS_INLINE auto name(const WideVec<T>&... x) {     \
    return joined(name(x.low...), name(x.high...)); \
  }
OS_BY_HALVES(to_bits)
OS_BY_HALVES(from_bits)
OS_BY_HALVES(magnitude)
OS_BY_HALVES(select)
OS_BY_HALVES(mul_add)
#undef OS_BY_HALVES

#ifdef OS_X86  // elsewhere those of lane.h serve, and these would hide them
template <class T>
OS_INLINE WideVec<T> larger(WideVec<T> a, WideVec<T> b) {
  return {larger(a.low, b.low), larger(a.high, b.high)};
}

template <class T>
OS_INLINE WideVec<T> smaller(WideVec<T> a, WideVec<T> b) {
  return {smaller(a.low, b.low), smaller(a.high, b.high)};
}
#endif

template <class T>
OS_INLINE bool any(const WideVec<T>& mask) {
  return any(mask.low | mask.high);
}

}  // namespace

template <class C>
struct Lane<WideVec<C>> {
  using Real = C;
  using Bits = WideVec<typename Vec<C>::Unsigned>;
  static constexpr bool fused = kFused;
};

}  // namespace onnx_stable
