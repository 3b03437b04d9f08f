// Vectors run along each row. For rows of at least two vectors.
#pragma once

#include "cpu/passes.h"
#include "cpu/tasks.h"
#include "cpu/transfer.h"

namespace onnx_stable {
namespace {

template <class Row, class C>
class AlongTile {
 public:
  using V = Vec<C>;

  // Small enough for the passes after the first to find the tile in a cache.
  static TileSize size_for(const Problem& problem) {
    const int64_t length = problem.reduced.count;
    if (length > 65536) return {1, 32768};
    return {least(V::width, most(1, most(4096, 256 * V::width) / length)), length};
  }

  AlongTile(const Problem& problem, TileSize size)
      : problem_(problem), room_(size.span + V::width), staged_(3 * size.rows * room_) {}

  OS_NOINLINE void load(const TilePlace& place) {
    place_ = place;
    has_terms_ = false;
    // The last span of a split row may be under a vector. It then starts early, and skips that
    // part.
    skipped_ = most(0, V::width - place.span);
    last_ = place.span + skipped_ - V::width;
    for (int i = 0; i < Row::inputs; ++i) {
      for (int64_t r = 0; r < place.rows; ++r) {
        const Stretch stretch = stretch_of(r, i, skipped_);
        offset_[i][r] = stretch.first_offset();
        if (is_direct<C>(problem_.type, stretch)) {
          in_[i][r] = static_cast<const C*>(problem_.input[i]) + offset_[i][r];
        } else {
          in_[i][r] = staged(r, i);
          read(problem_.type, problem_.input[i], stretch, staged(r, i));
        }
      }
    }
  }

  OS_NOINLINE V peak(int64_t) const {
    Tuple<V, 1> peaks[V::width];
    for (int64_t r = 0; r < place_.rows; ++r) {
      const Vectors<C> in = vectors_of(r);
      peaks[r][0] =
          larger(Row::key(V::load(in.a + last_), V::load(in.b + last_)), V(-Format<C>::infinity));
      peaks[r][0] = larger(largest_key<Row>(in), peaks[r][0]);
    }
    for (int64_t r = place_.rows; r < V::width; ++r) peaks[r][0] = V(0);
    const auto merge = [](const auto& a, const auto& b) {
      return Tuple<V, 1>{{larger(a[0], b[0])}};
    };
    return fold_lanes(peaks, merge)[0];
  }

  OS_NOINLINE typename Row::Sums sums(int64_t, const typename Row::Frame& frames) {
    typename Row::Sums sums[V::width];
    const int64_t rest = place_.span % V::width;
    const auto fresh = lanes_from<C>(V::width - rest);
    const bool usual = is_usual<Row>(frames);
    for (int64_t r = 0; r < place_.rows; ++r) {
      const Vectors<C> in = vectors_of(r);
      const typename Row::Frame frame = spread_lane(frames, r);
      if constexpr (Row::emits_shares) {
        sums[r] = sum_terms<SumOfTerms<V>, true>(true, {}, kept_terms(r, frame), Lookahead{});
      } else {
        sums[r] = sum_terms<Row, true>(usual, frame, in, lookahead(r));
      }
      if (rest == 0) continue;
      Row::add(sums[r], frame, select(fresh, V::load(in.a + last_), V(Row::padding)),
               select(fresh, V::load(in.b + last_), V(0)));
    }
    for (int64_t r = place_.rows; r < V::width; ++r) sums[r] = Row::none();
    frames_ = frames;
    return fold_lanes(sums, [](const auto& a, const auto& b) { return Row::merge(a, b); });
  }

  OS_NOINLINE void emit(const typename Row::Result* results) {
    const int64_t last = last_;
    for (int64_t r = 0; r < place_.rows; ++r) {
      const C *a = in_[0][r], *b = in_[Row::inputs - 1][r];
      const typename Row::Result result = spread_lane(*results, r);
      const Lookahead ahead = lookahead(r);
      // The output is laid out as input 0.
      const bool direct =
          skipped_ == 0 &&
          a == (const C*)address_of(problem_.type, problem_.input[0], offset_[0][r]);
      C* out = direct ? static_cast<C*>(problem_.output[0]) + offset_[0][r] : staged(r, 2);
      int64_t i = 0;
      if constexpr (Row::emits_shares) {
        if (has_terms_ && !Row::is_rescaled(frames_, *results).lane(r)) {
          for (const C* terms = staged(r, 2); i < last; i += V::width) {
            (V::load(terms + i) / result[Row::last]).store(out + i);
          }
        }
      }
      for (int64_t vector = 0; i < last; i += V::width, ++vector) {
        if (!Row::has_peak) ahead.fetch<Row>(vector);
        Row::emit(result, V::load(a + i), V::load(b + i)).store(out + i);
      }
      Row::emit(result, V::load(a + last), V::load(b + last)).store(out + last);
      if (!direct) write(problem_.type, out + skipped_, stretch_of(r, 0, 0), problem_.output[0]);
    }
  }

 private:
  OS_INLINE Vectors<C> vectors_of(int64_t r) const {
    return {in_[0][r], in_[Row::inputs - 1][r], V::width, place_.span / V::width};
  }

  // Of the row's whole vectors. Kept, they spare emit() its exponentials.
  OS_INLINE Vectors<C> kept_terms(int64_t r, const typename Row::Frame frame) {
    const Vectors<C> in = vectors_of(r);
    const Lookahead ahead = lookahead(r);
    C* const terms = staged(r, 2);
    for (int64_t i = 0, vector = 0; vector < in.count; i += V::width, ++vector) {
      ahead.fetch<Row>(vector);
      Row::addend(frame, V::load(in.a + i), V::load(in.b + i)).store(terms + i);
    }
    has_terms_ = true;
    return {terms, terms, V::width, in.count};
  }

  OS_INLINE int64_t tile_elements() const { return place_.rows * place_.span; }

  // The same row of the next tile, if rows follow each other in memory.
  OS_INLINE Lookahead lookahead(int64_t r) const {
    Lookahead ahead{{},
                    address_of(problem_.type, problem_.output[0], offset_[0][r]),
                    V::width * size_of(problem_.type)};
    for (int i = 0; i < Row::inputs; ++i) {
      ahead.input[i] =
          address_of(problem_.type, problem_.input[i], offset_[i][r] + tile_elements());
    }
    return ahead;
  }

  OS_INLINE Stretch stretch_of(int64_t r, int operand, int64_t earlier) const {
    return {problem_.reduced, operand, problem_.kept.offset(operand, place_.first_row + r),
            place_.begin - earlier, place_.span + earlier};
  }

  C* staged(int64_t r, int slot) { return staged_.get() + (3 * r + slot) * room_; }

  const Problem& problem_;
  const int64_t room_;
  Scratch<C> staged_;
  TilePlace place_;
  typename Row::Frame frames_;
  bool has_terms_;
  int64_t skipped_;
  int64_t last_;  // where a row's last vector starts; it may overlap the one before
  int64_t offset_[Row::inputs][V::width];
  const C* in_[Row::inputs][V::width];
};

}  // namespace
}  // namespace onnx_stable
