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
};

// Memory that a later pass will need. The pass that takes exponentials asks for a little of it
// with each vector, so that arithmetic and memory traffic overlap rather than take turns.
// The addresses are integers because they may lie past the end of a tensor.
struct Lookahead {
  uintptr_t input[2];  // the next tile's
  uintptr_t output;    // this tile's, for an op that takes exponentials before it emits
  int64_t step;        // bytes per vector

  template <class Row>
  OS_INLINE void fetch(int64_t vector) const {
    for (int line = 0; line < 2 * kRegisterBytes; line += 64) {
      const int64_t offset = vector * step + line;
      for (int i = 0; i < Row::inputs; ++i)
        __builtin_prefetch((const void*)(input[i] + offset), 0, 2);
      if (Row::emits && Row::has_peak) __builtin_prefetch((const void*)(output + offset), 0, 2);
    }
  }

  // An op without a peak takes its exponentials, if any, when it emits.
  template <class Row>
  OS_INLINE void visit(int64_t vector, int64_t) const {
    if (Row::has_peak) fetch<Row>(vector);
  }

  OS_INLINE void after_run(int64_t) const {}

  OS_INLINE Lookahead moved(int64_t bytes) const {
    return {{input[0] + bytes, input[1] + bytes}, output + bytes, step};
  }
};

OS_INLINE uintptr_t address_of(Type type, const void* tensor, int64_t offset) {
  return reinterpret_cast<uintptr_t>(tensor) + offset * size_of(type);
}

template <class C, int N>
OS_INLINE Tuple<Vec<C>, N> spread_lane(const Tuple<Vec<C>, N>& values, int64_t lane) {
  Tuple<Vec<C>, N> spread;
  for (int i = 0; i < N; ++i) spread[i] = Vec<C>(values[i].lane(lane));
  return spread;
}

// Given one vector per lane, merges the lanes of vector i into lane i of the result.
template <class C, int N, class Merge>
OS_INLINE Tuple<Vec<C>, N> fold_lanes(Tuple<Vec<C>, N>* vectors, Merge merge) {
  for (int count = Vec<C>::width / 2; count > 0; count /= 2) {
#pragma GCC unroll 1
    for (int i = 0; i < count; ++i) {
      Tuple<Vec<C>, N> even, odd;
      for (int part = 0; part < N; ++part) {
        even[part] = alternate<0>(vectors[2 * i][part], vectors[2 * i + 1][part]);
        odd[part] = alternate<1>(vectors[2 * i][part], vectors[2 * i + 1][part]);
      }
      vectors[i] = merge(even, odd);
    }
  }
  return vectors[0];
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

// side.visit<Row>(i, offset) is called along with each vector, and side.after_run(offset) with
// the end of each run.
template <class Row, class C, class Side>
OS_INLINE typename Row::Sums sum_block(const typename Row::Frame& frame, const Vectors<C>& in,
                                       int64_t first, Side& side) {
  typename Row::Sums total = Row::none();
  for (int64_t i = first; i < in.count;) {
    typename Row::Sums run = Row::none();
    for (const int64_t end = least(in.count, i + kRunLength); i < end; ++i) {
      const int64_t at = i * in.stride;
      Row::add(run, frame, Vec<C>::load(in.a + at), Vec<C>::load(in.b + at));
      side.template visit<Row>(i, at);
    }
    total = Row::merge(total, run);
    side.after_run(i * in.stride);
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

template <class Row, class C, class Side>
OS_INLINE typename Row::Sums sum_usual_block(typename Row::Frame frame, const Vectors<C>& in,
                                             int64_t first, Side& side) {
  if constexpr (Row::usually_zero >= 0) frame[Row::usually_zero] = Vec<C>(0);
  return sum_block<Row>(frame, in, first, side);
}

// The vectors from `first` on. Here and below, copies let the compiler keep things in registers.
template <class Row, bool Along, class C, class Side>
OS_NOINLINE typename Row::Sums sum_pairwise(typename Row::Frame frame, Vectors<C> in, int64_t first,
                                            Side& side) {
  if (in.count - first > kBlockLength) {
    const int64_t middle = first + round_up((in.count - first) / 2, kBlockLength);
    const auto sums =
        sum_pairwise<Row, Along, C>(frame, {in.a, in.b, in.stride, middle}, first, side);
    return Row::merge(sums, sum_pairwise<Row, Along>(frame, in, middle, side));
  }
  Side copy = side;
  typename Row::Frame own = frame;
  // With AVX2 the loop is short of registers, and reloading both halves would set its pace.
  for (int i = 0; Along && i < own.size; ++i) own[i].high = own[i].low;
  auto sums = is_usual<Row>(own) ? sum_usual_block<Row>(own, in, first, copy)
                                 : sum_block<Row>(own, in, first, copy);
  side = copy;
  return sums;
}

// `usual` is is_usual(frame), which a caller may know for many rows at once. `Along` says that all
// lanes belong to one row.
template <class Row, bool Along = false, class C, class Side>
OS_INLINE typename Row::Sums sum_terms(bool usual, const typename Row::Frame& frame,
                                       const Vectors<C>& in, Side&& side) {
  if (in.count <= kBlockLength && (usual || !Row::has_peak))
    return sum_usual_block<Row>(frame, in, 0, side);
  auto copy = side;
  auto sums = sum_pairwise<Row, Along>(frame, in, 0, copy);
  side = copy;
  return sums;
}

template <class Row, class C>
constexpr bool kSumsExponentials = std::is_base_of_v<ExpSumSteps<Vec<C>>, Row>;

template <class Row, class C>
OS_NOINLINE void finish_groups(const typename Row::Frame* frames, const typename Row::Sums* sums,
                               int64_t groups, typename Row::Result* results) {
  if constexpr (kSumsExponentials<Row, C>) {
    // As one loop the chain of dependent instructions is too long for groups to overlap.
    for (int64_t g = 0; g < groups; ++g) results[g][1] = Row::others(frames[g], sums[g]);
    for (int64_t g = 0; g < groups; ++g) results[g] = Row::result(frames[g][0], results[g][1]);
  } else {
    for (int64_t g = 0; g < groups; ++g) results[g] = Row::finish(frames[g], sums[g]);
  }
}

}  // namespace
}  // namespace onnx_stable
