// The inner loops of the row ops, which both kinds of tile share.
#pragma once

#include "cpu/vec.h"
#include "math/rows.h"
#include "problem.h"

namespace onnx_stable {
namespace {

// A tile holds a span of each of several rows. It answers for them in groups of one row per lane,
// so that the work done once per row is vectorised too.
struct TileSize {
  int64_t rows, span;
};

struct TilePlace {
  int64_t first_row, rows, begin, span;
};

constexpr int64_t kMaxTileRows = 1024;

// `count` vectors of each input, `stride` elements apart.
template <class C>
struct Vectors {
  const C *a, *b;
  int64_t stride, count;

  OS_INLINE Vectors part(int64_t first, int64_t longest) const {
    return {a + first * stride, b + first * stride, stride, least(longest, count - first)};
  }
};

// Memory that a later pass will need. The pass that takes exponentials asks for a little of it
// with each vector, so that arithmetic and memory traffic overlap rather than take turns.
// The addresses are integers because they may lie past the end of a tensor.
struct Lookahead {
  uintptr_t input[2], output;
  int64_t step;  // bytes per vector

  template <class Row>
  OS_INLINE void fetch(int64_t vector) const {
    for (int line = 0; line < 2 * kRegisterBytes; line += 64) {
      const int64_t offset = vector * step + line;
      for (int i = 0; i < Row::inputs; ++i)
        __builtin_prefetch((const void*)(input[i] + offset), 0, 2);
      if (Row::emits) __builtin_prefetch((const void*)(output + offset), 0, 2);
    }
  }

  OS_INLINE Lookahead moved(int64_t bytes) const {
    return {{input[0] + bytes, input[1] + bytes}, output + bytes, step};
  }
};

OS_INLINE uintptr_t address_of(Type type, const void* tensor, int64_t offset) {
  return reinterpret_cast<uintptr_t>(tensor) + offset * size_of(type);
}

template <class Row, class C>
OS_INLINE Vec<C> largest_key(const Vectors<C>& in) {
  using V = Vec<C>;
  const auto key = [&](int64_t i) { return Row::key(V::load(in.a + i), V::load(in.b + i)); };
  V even(-Format<C>::infinity), odd = even;
  int64_t i = 0;
  for (; i < (in.count - 1) * in.stride; i += 2 * in.stride) {
    even = larger(key(i), even);
    odd = larger(key(i + in.stride), odd);
  }
  if (i < in.count * in.stride) even = larger(key(i), even);
  return larger(even, odd);
}

// Terms are added in runs of 16, eight runs make a block, and blocks are added pairwise, so the
// rounding error barely grows with the length of a row.
constexpr int64_t kRunLength = 16, kBlockLength = 8 * kRunLength;

template <class Row, class C>
OS_INLINE typename Row::Sums sum_block(const typename Row::Frame& frame, const Vectors<C>& in,
                                       const Lookahead& ahead) {
  typename Row::Sums total = Row::none();
  for (int64_t i = 0; i < in.count;) {
    typename Row::Sums run = Row::none();
    for (const int64_t end = least(in.count, i + kRunLength); i < end; ++i) {
      if (Row::has_peak) ahead.fetch<Row>(i);
      Row::add(run, frame, Vec<C>::load(in.a + i * in.stride), Vec<C>::load(in.b + i * in.stride));
    }
    total = Row::merge(total, run);
  }
  return total;
}

// Whether a frame's `usually_zero` part is zero in every lane.
template <class Row>
OS_INLINE bool is_usual(const typename Row::Frame& frame) {
  if constexpr (Row::usually_zero < 0) {
    return false;
  } else {
    const auto size = magnitude(frame[Row::usually_zero]);
    return !any(size > std::decay_t<decltype(size)>(0));
  }
}

template <class Row, class C>
OS_INLINE typename Row::Sums sum_usual_block(typename Row::Frame frame, const Vectors<C>& in,
                                             const Lookahead& ahead) {
  if constexpr (Row::usually_zero >= 0) frame[Row::usually_zero] = Vec<C>(0);
  return sum_block<Row>(frame, in, ahead);
}

template <class Row, class C>
OS_NOINLINE typename Row::Sums sum_terms(const typename Row::Frame& frame, const Vectors<C>& in,
                                         const Lookahead& ahead) {
  if (in.count <= kBlockLength) {
    return is_usual<Row>(frame) ? sum_usual_block<Row>(frame, in, ahead)
                                : sum_block<Row>(frame, in, ahead);
  }
  const int64_t half = round_up(in.count / 2, kBlockLength);
  const typename Row::Sums first = sum_terms<Row>(frame, in.part(0, half), ahead);
  return Row::merge(first,
                    sum_terms<Row>(frame, in.part(half, in.count), ahead.moved(half * ahead.step)));
}

// sum_terms, with its common case inlined into a tile's loop over short rows.
template <class Row, class C>
OS_INLINE typename Row::Sums sum_terms_inline(bool usual, const typename Row::Frame& frame,
                                              const Vectors<C>& in, const Lookahead& ahead) {
  if (in.count <= kBlockLength && (usual || !Row::has_peak))
    return sum_usual_block<Row>(frame, in, ahead);
  const typename Row::Frame copy = frame;  // so that the frame itself can stay in registers
  return sum_terms<Row>(copy, Vectors<C>(in), Lookahead(ahead));
}

}  // namespace
}  // namespace onnx_stable
