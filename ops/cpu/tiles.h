// The two ways to lay rows over vectors. A tile holds a span of each of several rows, and answers
// for them in groups of one row per lane, so that the work done once per row is vectorised too.
#pragma once

#include "cpu/tasks.h"
#include "cpu/transfer.h"
#include "math/rows.h"

namespace onnx_stable {
namespace {

struct TileSize {
  int64_t rows, span;
};

struct TilePlace {
  int64_t first_row, rows, begin, span;
};

constexpr int64_t kMaxTileRows = 256;

// Sums at most this many terms in sequence, and those sums pairwise, so the error barely grows.
constexpr int64_t kSequentialTerms = 16;

// `count` vectors, `stride` elements apart.
template <class Row, class C>
OS_INLINE typename Row::Sums sum_in_sequence(const typename Row::Frame& frame, const C* a,
                                             const C* b, int64_t stride, int64_t count) {
  typename Row::Sums sums = Row::none();
  for (int64_t i = 0; i < count * stride; i += stride) {
    Row::add(sums, frame, Vec<C>::load(a + i), Vec<C>::load(b + i));
  }
  return sums;
}

template <class Row, class C>
OS_NOINLINE void sum_pairwise(const typename Row::Frame& frame, const C* a, const C* b,
                              int64_t stride, int64_t count, typename Row::Sums& sums) {
  if (count <= kSequentialTerms) {
    sums = sum_in_sequence<Row>(frame, a, b, stride, count);
    return;
  }
  const int64_t half = round_up(count / 2, kSequentialTerms);
  typename Row::Sums second;
  sum_pairwise<Row>(frame, a, b, stride, half, sums);
  sum_pairwise<Row>(frame, a + half * stride, b + half * stride, stride, count - half, second);
  sums = Row::merge(sums, second);
}

template <class Row, class C>
OS_INLINE Vec<C> largest_key(const C* a, const C* b, int64_t stride, int64_t count) {
  using V = Vec<C>;
  V even(-Format<C>::infinity), odd = even;
  int64_t i = 0;
  for (; i < (count - 1) * stride; i += 2 * stride) {
    even = larger(Row::key(V::load(a + i), V::load(b + i)), even);
    odd = larger(Row::key(V::load(a + i + stride), V::load(b + i + stride)), odd);
  }
  if (i < count * stride) even = larger(Row::key(V::load(a + i), V::load(b + i)), even);
  return larger(even, odd);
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

// Vectors run along each row. For long rows; every span holds at least one whole vector.
template <class Row, class C>
class AlongTile {
 public:
  using V = Vec<C>;

  // Small enough for the passes after the first to find the tile in a cache.
  static TileSize size_for(const Problem& problem) {
    const int64_t length = problem.reduced.count;
    if (length > 65536) return {1, 32768};
    return {least(V::width, most(1, 4096 / length)), length};
  }

  AlongTile(const Problem& problem, TileSize size)
      : problem_(problem), room_(size.span + V::width), staged_(3 * size.rows * room_) {}

  OS_NOINLINE void load(const TilePlace& place) {
    place_ = place;
    // The last span of a split row may be short. It then starts earlier, and skips the overlap.
    skipped_ = most(0, V::width - place.span);
    length_ = place.span + skipped_;
    for (int64_t r = 0; r < place.rows; ++r) {
      for (int i = 0; i < Row::inputs; ++i) {
        const Stretch stretch = stretch_of(r, i, skipped_);
        if (is_direct<C>(problem_.type, stretch)) {
          in_[i][r] = static_cast<const C*>(problem_.input[i]) + stretch.first_offset();
        } else {
          in_[i][r] = staged(r, i);
          read(problem_.type, problem_.input[i], stretch, staged(r, i));
        }
      }
    }
  }

  OS_NOINLINE V peak(int64_t) const {
    Tuple<V, 1> peaks[V::width];
    const int64_t last = length_ - V::width;
    for (int64_t r = 0; r < V::width; ++r) {
      peaks[r][0] = V(-Format<C>::infinity);
      if (r >= place_.rows) continue;
      const C *a = in_[0][r], *b = in_[Row::inputs - 1][r];
      peaks[r][0] = larger(Row::key(V::load(a + last), V::load(b + last)),
                           largest_key<Row>(a, b, V::width, length_ / V::width));
    }
    const auto merge = [](auto a, auto b) { return Tuple<V, 1>{{larger(a[0], b[0])}}; };
    return fold_lanes(peaks, merge)[0];
  }

  OS_NOINLINE typename Row::Sums sums(int64_t, const typename Row::Frame& frames) const {
    typename Row::Sums sums[V::width];
    const int64_t whole = place_.span / V::width, rest = place_.span % V::width;
    const int64_t last = length_ - V::width;
    const auto fresh = lanes_from<C>(V::width - rest);
    for (int64_t r = 0; r < place_.rows; ++r) {
      const C *a = in_[0][r], *b = in_[Row::inputs - 1][r];
      const typename Row::Frame frame = spread_lane(frames, r);
      sum_pairwise<Row>(frame, a, b, V::width, whole, sums[r]);
      if (rest == 0) continue;
      Row::add(sums[r], frame, select(fresh, V::load(a + last), V(Row::padding)),
               select(fresh, V::load(b + last), V(0)));
    }
    for (int64_t r = place_.rows; r < V::width; ++r) sums[r] = Row::none();
    return fold_lanes(sums, [](const auto& a, const auto& b) { return Row::merge(a, b); });
  }

  OS_NOINLINE void emit(const typename Row::Result* results) {
    const int64_t last = length_ - V::width;
    for (int64_t r = 0; r < place_.rows; ++r) {
      const C *a = in_[0][r], *b = in_[Row::inputs - 1][r];
      const typename Row::Result result = spread_lane(*results, r);
      const Stretch stretch = stretch_of(r, 0, 0);
      const bool direct = skipped_ == 0 && is_direct<C>(problem_.type, stretch);
      C* out = direct ? static_cast<C*>(problem_.output[0]) + stretch.first_offset() : staged(r, 2);
      for (int64_t i = 0; i < last + V::width; i += V::width) {
        const int64_t at = least(i, last);
        Row::emit(result, V::load(a + at), V::load(b + at)).store(out + at);
      }
      if (!direct) write(problem_.type, out + skipped_, stretch, problem_.output[0]);
    }
  }

 private:
  Stretch stretch_of(int64_t r, int operand, int64_t earlier) const {
    return {problem_.reduced, operand, problem_.kept.offset(operand, place_.first_row + r),
            place_.begin - earlier, place_.span + earlier};
  }

  C* staged(int64_t r, int slot) { return staged_.get() + (3 * r + slot) * room_; }

  const Problem& problem_;
  const int64_t room_;
  Scratch<C> staged_;
  TilePlace place_;
  int64_t skipped_, length_;
  const C* in_[Row::inputs][V::width];
};

// Each lane has a row of its own. For short rows, and for rows along any axis but the last.
// The tile is copied into a panel, whose line j holds element j of every row. That transposes
// short rows, and spares strided ones the cache conflicts of a stride that is a power of two.
template <class Row, class C>
class AcrossTile {
 public:
  using V = Vec<C>;

  static TileSize size_for(const Problem& problem) {
    const int64_t length = most(1, problem.reduced.count);
    const int64_t span = length <= 512 ? length : 128;
    const int64_t rows = least(kMaxTileRows, span <= 128 ? kMaxTileRows : 64);
    return {least(rows, round_up(problem.kept.count, V::width)), span};
  }

  AcrossTile(const Problem& problem, TileSize size)
      : problem_(problem), stride_(size.rows + V::width), panels_(Row::inputs * size.span * stride_) {
    for (int i = 0; i < Row::inputs; ++i) panel_[i] = panels_.get() + i * size.span * stride_;
  }

  OS_NOINLINE void load(const TilePlace& place) {
    place_ = place;
    for (int i = 0; i < Row::inputs; ++i) {
      for (int64_t j = 0; j < place.span; ++j) {
        C* line = panel_[i] + j * stride_;
        read(problem_.type, problem_.input[i], stretch_of(j, i), line);
        fill(line, place.rows, round_up(place.rows, V::width), C(0));
      }
    }
  }

  OS_NOINLINE V peak(int64_t group) const {
    const int64_t at = group * V::width;
    return largest_key<Row>(panel_[0] + at, panel_[Row::inputs - 1] + at, stride_, place_.span);
  }

  typename Row::Sums sums(int64_t group, const typename Row::Frame& frame) const {
    const int64_t at = group * V::width;
    typename Row::Sums sums;
    sum_pairwise<Row>(frame, panel_[0] + at, panel_[Row::inputs - 1] + at, stride_, place_.span, sums);
    return sums;
  }

  OS_NOINLINE void emit(const typename Row::Result* results) {
    const int64_t rows = place_.rows;
    for (int64_t j = 0; j < place_.span; ++j) {
      C* a = panel_[0] + j * stride_;
      const C* b = panel_[Row::inputs - 1] + j * stride_;
      const Stretch stretch = stretch_of(j, 0);
      const bool direct = rows % V::width == 0 && is_direct<C>(problem_.type, stretch);
      C* out = direct ? static_cast<C*>(problem_.output[0]) + stretch.first_offset() : a;
      for (int64_t at = 0, group = 0; at < rows; at += V::width, ++group) {
        Row::emit(results[group], V::load(a + at), V::load(b + at)).store(out + at);
      }
      if (!direct) write(problem_.type, out, stretch, problem_.output[0]);
    }
  }

 private:
  Stretch stretch_of(int64_t j, int operand) const {
    return {problem_.kept, operand, problem_.reduced.offset(operand, place_.begin + j),
            place_.first_row, place_.rows};
  }

  const Problem& problem_;
  const int64_t stride_;
  Scratch<C> panels_;
  C* panel_[Row::inputs];
  TilePlace place_;
};

}  // namespace
}  // namespace onnx_stable
