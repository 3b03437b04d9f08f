// The four element types in device memory.
#pragma once

#include <cuda_fp16.h>

#include <type_traits>

#include "math/halves.h"
#include "problem.h"

namespace onnx_stable {
namespace {

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

template <class T>
using Compute = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
__device__ __forceinline__ Compute<T> widen(T x) {
  if constexpr (std::is_same_v<T, Float16>) {
    return __half2float(__ushort_as_half(x.bits));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return from_bfloat16<float>(x.bits);
  } else {
    return x;
  }
}

template <class T>
__device__ __forceinline__ T narrow(Compute<T> x) {
  if constexpr (std::is_same_v<T, Float16>) {
    return {__half_as_ushort(__float2half_rn(x))};
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return {static_cast<uint16_t>(to_bfloat16(x))};
  } else {
    return x;
  }
}

// What one vector load or store moves.
template <class T>
struct alignas(16) Pack {
  static constexpr int size = 16 / sizeof(T);
  T at[size];
};

// The intrinsics are single instructions. A plain assignment may be split up again.
template <class T>
__device__ __forceinline__ Pack<T> load_pack(const T* from) {
  return reinterpret<Pack<T>>(__ldg(reinterpret_cast<const uint4*>(from)));
}

template <class T>
__device__ __forceinline__ void store_pack(const Pack<T>& pack, T* to) {
  __stwb(reinterpret_cast<uint4*>(to), reinterpret<uint4>(pack));
}

bool is_pack_aligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16 == 0; }

struct Offsets {
  int64_t a, b;
};

// Out of line, because 64-bit division is long and most walks need none.
__device__ __noinline__ Offsets divided_offsets(const Walk& walk, int64_t index) {
  Offsets offsets{0, 0};
#pragma unroll 1
  for (int d = 0; d < walk.rank; ++d) {
    const int64_t outer = d + 1 < walk.rank ? index / walk.size[d] : 0;
    const int64_t position = index - outer * walk.size[d];
    offsets.a += position * walk.stride[0][d];
    offsets.b += position * walk.stride[1][d];
    index = outer;
  }
  return offsets;
}

// Walk::offset for both operands at once.
__device__ __forceinline__ Offsets offsets_of(const Walk& walk, int64_t index) {
  if (walk.rank > 1) return divided_offsets(walk, index);
  return {index * walk.stride[0][0], index * walk.stride[1][0]};
}

// A tensor whose type is known only at run time, for kernels that are not worth four copies.
struct AnyTensor {
  void* data;
  Type type;

  template <class C>
  __device__ __forceinline__ C get(int64_t i) const {
    if (type == Type::Float32) return C(static_cast<const float*>(data)[i]);
    if (type == Type::Float16) return C(widen(static_cast<const Float16*>(data)[i]));
    if (type == Type::BFloat16) return C(widen(static_cast<const BFloat16*>(data)[i]));
    return C(static_cast<const double*>(data)[i]);
  }

  template <class C>
  __device__ __forceinline__ void set(int64_t i, C value) const {
    if (type == Type::Float32) {
      static_cast<float*>(data)[i] = float(value);
    } else if (type == Type::Float16) {
      static_cast<Float16*>(data)[i] = narrow<Float16>(float(value));
    } else if (type == Type::BFloat16) {
      static_cast<BFloat16*>(data)[i] = narrow<BFloat16>(float(value));
    } else {
      static_cast<double*>(data)[i] = double(value);
    }
  }
};

}  // namespace
}  // namespace onnx_stable
