#pragma once

// Shared code is compiled once per instruction set. Were it ever emitted out of line, the linker
// could keep the AVX-512 copy for every caller, so it is always inlined.
#ifdef __CUDACC__
#define OS_INLINE __host__ __device__ __forceinline__
#else
#define OS_INLINE inline __attribute__((always_inline))
#endif
