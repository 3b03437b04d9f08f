// Transposes short rows to one row per lane and back, in squares of 16 bytes a side, which every
// instruction set shuffles cheaply.
#pragma once

#include "cpu/vec.h"
#include "problem.h"

namespace onnx_stable {
namespace {

template <class C>
constexpr int kSquare = 16 / sizeof(C);

// Within each 16 bytes, takes `Run` lanes from a and from b in turn, from the given half.
template <class C, int Run, int Half>
struct Interleave {
  static constexpr int source(int i, int lanes) {
    const int within = i % kSquare<C>, turn = within / Run;
    return i - within + Half * kSquare<C> / 2 + turn / 2 * Run + within % Run + turn % 2 * lanes;
  }
};

OS_INLINE void transpose_squares(Register<float> (&r)[4]) {
  const auto a = shuffle<Interleave<float, 1, 0>, float>(r[0], r[1]);
  const auto b = shuffle<Interleave<float, 1, 1>, float>(r[0], r[1]);
  const auto c = shuffle<Interleave<float, 1, 0>, float>(r[2], r[3]);
  const auto d = shuffle<Interleave<float, 1, 1>, float>(r[2], r[3]);
  r[0] = shuffle<Interleave<float, 2, 0>, float>(a, c);
  r[1] = shuffle<Interleave<float, 2, 1>, float>(a, c);
  r[2] = shuffle<Interleave<float, 2, 0>, float>(b, d);
  r[3] = shuffle<Interleave<float, 2, 1>, float>(b, d);
}

OS_INLINE void transpose_squares(Register<double> (&r)[2]) {
  const auto first = shuffle<Interleave<double, 1, 0>, double>(r[0], r[1]);
  r[1] = shuffle<Interleave<double, 1, 1>, double>(r[0], r[1]);
  r[0] = first;
}

// A register from pieces of 16 bytes that lie `stride` elements apart.
template <class C>
OS_INLINE Register<C> load_pieces(const C* from, [[maybe_unused]] int64_t stride) {
  const auto piece = [&](int i) {
    Register<float, 16> value;
    memcpy(&value, from + i * stride, sizeof value);
    return value;
  };
#if defined(__AVX512F__)
  const __m256 low = _mm256_set_m128(piece(1), piece(0)),
               high = _mm256_set_m128(piece(3), piece(2));
  return (Register<C>)_mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1);
#elif defined(__AVX2__)
  return (Register<C>)_mm256_set_m128(piece(1), piece(0));
#else
  return (Register<C>)piece(0);
#endif
}

template <int Piece, class C>
OS_INLINE void store_piece(Register<C> value, C* to) {
#if defined(__AVX512F__)
  const __m128 piece = _mm512_extractf32x4_ps((__m512)value, Piece);
#elif defined(__AVX2__)
  const __m128 piece = _mm256_extractf128_ps((__m256)value, Piece);
#else
  const Register<C> piece = value;
#endif
  memcpy(to, &piece, sizeof piece);
}

// In the order of the rows, so that a row shorter than a piece is overwritten by the next.
template <int Piece = 0, class C>
OS_INLINE void store_squares(const Register<C> (&r)[kSquare<C>], C* to, int64_t length) {
  for (int i = 0; i < kSquare<C>; ++i)
    store_piece<Piece>(r[i], to + (Piece * kSquare<C> + i) * length);
  if constexpr (16 * (Piece + 1) < kRegisterBytes) store_squares<Piece + 1>(r, to, length);
}

// panel[j][i] = rows[i][j], for a whole number of registers of rows. The last square of a row
// overlaps the one before. A row shorter than a square needs that much room after `rows`, and
// as many lines in the panel.
template <class C>
OS_NOINLINE void rows_to_panel(const C* rows, int64_t count, int64_t length, C* panel,
                               int64_t stride) {
  constexpr int side = kSquare<C>;
  for (int64_t next = 0; next < length; next += side) {
    const int64_t j = most(0, least(next, length - side));
    for (int64_t i = 0; i < count; i += Vec<C>::half) {
      Register<C> r[side];
      for (int s = 0; s < side; ++s) r[s] = load_pieces(rows + (i + s) * length + j, side * length);
      transpose_squares(r);
      for (int s = 0; s < side; ++s) store_register(r[s], panel + (j + s) * stride + i);
    }
  }
}

template <class C>
OS_NOINLINE void panel_to_rows(const C* panel, int64_t stride, int64_t count, int64_t length,
                               C* rows) {
  constexpr int side = kSquare<C>;
  for (int64_t next = 0; next < length; next += side) {
    const int64_t j = most(0, least(next, length - side));
    for (int64_t i = 0; i < count; i += Vec<C>::half) {
      Register<C> r[side];
      for (int s = 0; s < side; ++s) r[s] = load_register(panel + (j + s) * stride + i);
      transpose_squares(r);
      store_squares(r, rows + i * length + j, length);
    }
  }
}

}  // namespace
}  // namespace onnx_stable
