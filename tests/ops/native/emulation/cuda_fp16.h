// Stands in for CUDA's float16 conversions.
#pragma once

#include "cuda_runtime.h"
#include "math/halves.h"

inline uint16_t __ushort_as_half(uint16_t bits) { return bits; }
inline uint16_t __half_as_ushort(uint16_t half) { return half; }
inline float __half2float(uint16_t half) { return onnx_stable::from_float16<float>(half); }
inline uint16_t __float2half_rn(float x) { return uint16_t(onnx_stable::to_float16(x)); }
