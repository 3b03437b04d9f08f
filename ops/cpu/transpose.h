// Transposes short rows to one row per lane, in squares of 16 bytes a side, which every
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

// A shuffle that is chosen at run time. It picks the smallest units that the processor can.
template <class C>
class LaneChoice {
 public:
  void set(int64_t lane, int64_t source) {
    for (int i = 0; i < kUnits; ++i) units_[lane * kUnits + i] = Unit(source * kUnits + i);
  }

  OS_INLINE Vec<C> from(const Vec<C>& x) const { return {pick(x.low), pick(x.high)}; }

 private:
#if defined(__aarch64__)
  using Unit = uint8_t;
#elif defined(__AVX512F__) || defined(__AVX2__)
  using Unit = uint32_t;
#else
  using Unit = typename Vec<C>::Unsigned;
#endif
  static constexpr int kUnits = sizeof(C) / sizeof(Unit);

  OS_INLINE Register<C> pick(Register<C> x) const {
#if defined(__aarch64__)
    return (Register<C>)vqtbl1q_u8((uint8x16_t)x, (uint8x16_t)units_);
#elif defined(__AVX512F__)
    return (Register<C>)_mm512_permutexvar_ps((__m512i)units_, (__m512)x);
#elif defined(__AVX2__)
    return (Register<C>)_mm256_permutevar8x32_ps((__m256)x, (__m256i)units_);
#else
    Register<C> picked;
    for (int i = 0; i < Vec<C>::half; ++i) picked[i] = x[units_[i]];
    return picked;
#endif
  }

  Register<Unit> units_;
};

}  // namespace
}  // namespace onnx_stable
