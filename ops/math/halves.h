// float16 and bfloat16 to and from float32 lanes, rounding to nearest even. The 16 bits sit in the
// low half of a 32-bit lane.
#pragma once

#include "math/lane.h"

namespace onnx_stable {

template <class V>
OS_INLINE V from_bfloat16(Bits<V> bits) {
  return from_bits(bits << 16);
}

template <class V>
OS_INLINE Bits<V> to_bfloat16(V x) {
  using B = Bits<V>;
  const B bits = to_bits(select(x == x, x, V(Format<float>::nan)));
  return (bits + B(0x7fff) + ((bits >> 16) & B(1))) >> 16;
}

// For processors with no conversion instruction.
template <class V>
OS_INLINE V from_float16(Bits<V> bits) {
  using B = Bits<V>;
  const B rebiased = ((bits & B(0x7fff)) << 13) + B((127 - 15) << 23);
  const V normal = from_bits(rebiased);
  const V subnormal = from_bits(rebiased + B(1 << 23)) - V(0x1p-14f);
  const V not_finite = from_bits(rebiased | B(0xff << 23));
  const V value =
      select(normal < V(0x1p-14f), subnormal, select(normal < V(0x1p16f), normal, not_finite));
  return from_bits(to_bits(value) | ((bits & B(0x8000)) << 16));
}

template <class V>
OS_INLINE Bits<V> to_float16(V x) {
  using B = Bits<V>;
  const V size = smaller(magnitude(x), V(0x1p16f));  // 2^16 becomes infinity
  const B bits = to_bits(size);
  const B normal = (bits - B((127 - 15) << 23) + B(0xfff) + ((bits >> 13) & B(1))) >> 13;
  const B subnormal = to_bits(size + V(0.5f)) - to_bits(V(0.5f));  // the addition does the rounding
  const B value = select(x == x, select(size < V(0x1p-14f), subnormal, normal), B(0x7e00));
  return value | ((to_bits(x) >> 16) & B(0x8000));
}

}  // namespace onnx_stable
