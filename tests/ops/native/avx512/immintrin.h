// Stands in for the AVX-512 intrinsics that ops/cpu uses, so that a processor without them can
// still run the kernels at that width.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "math/halves.h"

typedef float __m128 __attribute__((vector_size(16)));
typedef float __m256 __attribute__((vector_size(32)));
typedef uint16_t __m256i __attribute__((vector_size(32)));
typedef float __m512 __attribute__((vector_size(64)));
typedef uint32_t __m512i __attribute__((vector_size(64)));
typedef double __m512d __attribute__((vector_size(64)));
enum { _MM_FROUND_TO_NEAREST_INT };

#define OS_LANEWISE(Result, signature, lane)                                          \
  static __attribute__((noinline, unused)) Result signature {                         \
    Result result{};                                                                  \
    for (unsigned i = 0; i < sizeof result / sizeof result[0]; ++i) result[i] = lane; \
    return result;                                                                    \
  }

// clang-format off
OS_LANEWISE(__m512, _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c), fmaf(a[i], b[i], c[i]))
OS_LANEWISE(__m512d, _mm512_fmadd_pd(__m512d a, __m512d b, __m512d c), fma(a[i], b[i], c[i]))
OS_LANEWISE(__m512, _mm512_max_ps(__m512 a, __m512 b), a[i] > b[i] ? a[i] : b[i])
OS_LANEWISE(__m512d, _mm512_max_pd(__m512d a, __m512d b), a[i] > b[i] ? a[i] : b[i])
OS_LANEWISE(__m512, _mm512_min_ps(__m512 a, __m512 b), a[i] < b[i] ? a[i] : b[i])
OS_LANEWISE(__m512d, _mm512_min_pd(__m512d a, __m512d b), a[i] < b[i] ? a[i] : b[i])
OS_LANEWISE(__m512, _mm512_cvtph_ps(__m256i a), onnx_stable::from_float16<float>(a[i]))
OS_LANEWISE(__m256i, _mm512_cvtps_ph(__m512 a, int), uint16_t(onnx_stable::to_float16(float(a[i]))))
OS_LANEWISE(__m256, _mm256_set_m128(__m128 high, __m128 low), i < 4 ? low[i] : high[i - 4])
OS_LANEWISE(__m512, _mm512_castps256_ps512(__m256 a), i < 8 ? a[i] : NAN)
OS_LANEWISE(__m512, _mm512_insertf32x8(__m512 a, __m256 b, unsigned at), i / 8 == at ? b[i % 8] : a[i])
OS_LANEWISE(__m512, _mm512_permutexvar_ps(__m512i at, __m512 a), a[at[i] % 16])
