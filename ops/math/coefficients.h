// Written by fit_coefficients.py. Do not edit.
// clang-format off
#pragma once

#include "math/lane.h"

namespace onnx_stable {

// (exp(x) - 1 - x) / x^2 for |x| <= log(2) / 2.
template <class V>
OS_INLINE V exp_remainder(V x) {
  if constexpr (sizeof(Real<V>) == 4) {
    // Adds a relative error of at most 1.4e-08.
    return polynomial(x, 0x1.fffffep-2f, 0x1.5554aep-3f, 0x1.555722p-5f,
                      0x1.1228ccp-7f, 0x1.6b6536p-10f);
  } else {
    // Adds a relative error of at most 3.1e-19.
    return polynomial(x, 0x1.000000p-1, 0x1.5555555555559p-3, 0x1.555555555554cp-5,
                      0x1.111111110f655p-7, 0x1.6c16c16c1b324p-10, 0x1.a01a01b00361cp-13,
                      0x1.a01a018b459a1p-16, 0x1.71ddf80fc3466p-19, 0x1.27e5197d81067p-22,
                      0x1.af5f2baf230adp-26, 0x1.1f1041ec64f7bp-29);
  }
}

// (exp(x) - 1) / x for |x| <= log(2) / 2, for sums, whose own rounding is as large.
template <class V>
OS_INLINE V quick_exp_slope(V x) {
  if constexpr (sizeof(Real<V>) == 4) {
    // Adds a relative error of at most 1.0e-07.
    return polynomial(x, 0x1.fffff0p-1f, 0x1.fffdbep-2f, 0x1.555d06p-3f,
                      0x1.573c94p-5f, 0x1.0eaea4p-7f);
  } else {
    // Adds a relative error of at most 4.5e-18.
    return polynomial(x, 0x1.000000p+0, 0x1.000000000000cp-1, 0x1.5555555555516p-3,
                      0x1.555555554fe5fp-5, 0x1.1111111120dd7p-7, 0x1.6c16c185ec874p-10,
                      0x1.a01a014ee7b4bp-13, 0x1.a019960993714p-16, 0x1.71ded4ca0ef5ap-19,
                      0x1.28b0ac705a4d0p-22, 0x1.adfd8401e73d0p-26);
  }
}

// (2 atanh(s) / s - 2) / x for x = s^2 <= 1 / 9.
template <class V>
OS_INLINE V atanh_remainder(V x) {
  if constexpr (sizeof(Real<V>) == 4) {
    // Adds a relative error of at most 4.6e-09.
    return polynomial(x, 0x1.555500p-1f, 0x1.99d28ap-2f, 0x1.1eb580p-2f,
                      0x1.1efad6p-2f);
  } else {
    // Adds a relative error of at most 1.4e-18.
    return polynomial(x, 0x1.5555555555534p-1, 0x1.99999999a0972p-2, 0x1.249249207ea54p-2,
                      0x1.c71c742224a3fp-3, 0x1.745cb34ec3bd2p-3, 0x1.3b1de8cda1ed1p-3,
                      0x1.1067236fbd6e7p-3, 0x1.efe1a39d12f62p-4, 0x1.558a6a66a65a5p-4,
                      0x1.5c9b21451c870p-3);
  }
}

}  // namespace onnx_stable
