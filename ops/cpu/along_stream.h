// A stream (stream.h) whose vectors run along each row, straight from the tensor's memory.
#pragma once

#include "cpu/stream.h"

namespace onnx_stable {
namespace {

template <class Row, class C>
class AlongStream {
 public:
  static bool suits(const Problem& problem) {
    const Walk& reduced = problem.reduced;
    // A row stays on one thread, so a few very long ones are better cut up.
    const bool divides = reduced.count <= 65536 || problem.kept.count >= 8;
    return is_stored_as<C>(problem.type) && reduced.is_contiguous(0) && problem.kept.rank == 1 &&
           reduced.count >= 2 * width && divides;
  }

  static StreamTiles tiles_for(const Problem& problem) {
    // Finishing a tile is a long chain of dependent instructions, which its rows share.
    return {problem.kept, least(width, most(1, 16384 / problem.reduced.count)), 1};
  }

  AlongStream(const Problem& problem, const StreamTiles&)
      : in_(static_cast<const C*>(problem.input[0])),
        out_(static_cast<C*>(problem.output[0])),
        length_(problem.reduced.count) {}

  OS_NOINLINE void begin(const StreamTile& tile) {
    for (int64_t r = 0; r < tile.rows; ++r) {
      const Vectors<C> in = vectors_at(offset_of(tile, r));
      peaks_[r][0] = larger(V::load(in.a + tail()), largest_key<Row>(in));
    }
  }

  // Takes the peaks of `tile` and the results of `previous`, and leaves those of `next` and `tile`.
  OS_NOINLINE void advance(const StreamTile previous, const StreamTile tile,
                           const StreamTile next) {
    for (int64_t r = tile.rows; r < width; ++r) peaks_[r][0] = V(0);
    const auto highest = [](const auto& a, const auto& b) { return Peak{{larger(a[0], b[0])}}; };
    const typename Row::Frame frames = Row::frame(fold_lanes(peaks_, highest)[0]);
    const bool usual = is_usual<Row>(frames);

    typename Row::Sums sums[width];
    for (int64_t r = 0; r < most(tile.rows, most(previous.rows, next.rows)); ++r) {
      const int64_t ahead = offset_of(next, r), behind = offset_of(previous, r);
      const int64_t row_behind = least(r, previous.rows - 1);
      Neighbours others{in_ + ahead,
                        in_ + behind,
                        out_ + (Row::emits ? behind : 0),
                        {results_[0].lane(row_behind), results_[1].lane(row_behind)},
                        V(-Format<C>::infinity),
                        next.first_row == tile.first_row ? length_ : -ahead & (width - 1),
                        previous.first_row == tile.first_row ? length_ : -behind & (width - 1),
                        length_};
      const Vectors<C> in = vectors_at(offset_of(tile, r));
      const typename Row::Frame frame = spread_lane(frames, least(r, tile.rows - 1));
      sums[r] = sum_terms<Row, true>(usual, frame, in, others);
      if (length_ % width != 0) {
        const auto fresh = lanes_from<C>(width - length_ % width);
        Row::add(sums[r], frame, select(fresh, V::load(in.a + tail()), V(Row::padding)), V(0));
        others.do_ends();
      }
      peaks_[r][0] = others.peak;
    }

    for (int64_t r = tile.rows; r < width; ++r) sums[r] = Row::none();
    const auto totals =
        fold_lanes(sums, [](const auto& a, const auto& b) { return Row::merge(a, b); });
    finish_groups<Row, C>(&frames, &totals, 1, &results_);
    for (int64_t r = 0; !Row::emits && r < tile.rows; ++r) {
      out_[tile.first_row + r] = results_[0].lane(r);
    }
  }

  OS_NOINLINE void end(const StreamTile& tile) const {
    if constexpr (Row::emits) {
      for (int64_t r = 0; r < tile.rows; ++r) {
        const Result result = spread_lane(results_, r);
        const auto put = [&](int64_t at) {
          Row::emit(result, V::load(in_ + at), V(0)).store(out_ + at);
        };
        const int64_t first = offset_of(tile, r), last = first + tail();
        for (int64_t at = first; at < last; at += width) put(at);
        put(last);
      }
    }
  }

 private:
  using V = Vec<C>;
  using Peak = Tuple<V, 1>;
  using Result = typename Row::Result;
  static constexpr int64_t width = V::width;

  // The work on the same row of the other two tiles. It is fetched during a run and done after it:
  // one loop for all three would have too few registers.
  struct Neighbours {
    const C *next, *previous;
    C* out;
    C result[2];
    V peak;
    // How far each has got. They start on cache lines, since neither peaks nor results depend on
    // where vectors begin, and at `length` if there is no such tile.
    int64_t in_next, in_previous, length;

    template <class>
    OS_INLINE void visit(int64_t, int64_t at) const {
      constexpr int kBytesAhead = 1024;
      fetch_vector(next + at, kBytesAhead);
      if constexpr (Row::emits) {
        fetch_vector(previous + at, kBytesAhead);
        fetch_vector(out + at, kBytesAhead);
      }
    }

    OS_INLINE void after_run(int64_t summed) {
      const int64_t end = least(summed, length - width + 1);
      for (; in_next < end; in_next += width) look_at(in_next);
      for (; Row::emits && in_previous < end; in_previous += width) emit_at(in_previous);
    }

    OS_INLINE void do_ends() {
      for (int64_t at : {int64_t(0), length - width}) {
        look_at(at);
        emit_at(at);
      }
    }

    OS_INLINE void look_at(int64_t at) { peak = larger(V::load(next + at), peak); }

    OS_INLINE void emit_at(int64_t at) const {
      if constexpr (Row::emits) {
        Row::emit({{V(result[0]), V(result[1])}}, V::load(previous + at), V(0)).store(out + at);
      }
    }
  };

  // Past the last row, the last one again.
  OS_INLINE int64_t offset_of(const StreamTile& tile, int64_t r) const {
    return tile.offset + least(r, tile.rows - 1) * length_;
  }

  OS_INLINE Vectors<C> vectors_at(int64_t offset) const {
    return {in_ + offset, in_ + offset, width, length_ / width};
  }

  // A row's last vector, which may overlap the one before.
  OS_INLINE int64_t tail() const { return length_ - width; }

  const C* const in_;
  C* const out_;
  const int64_t length_;
  Peak peaks_[width];
  Result results_{{V(0), V(0)}};
};

}  // namespace
}  // namespace onnx_stable
