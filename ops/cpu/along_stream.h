// A stream (stream.h) whose vectors run along each row, straight from the tensor's memory.
#pragma once

#include "cpu/along_tile.h"
#include "cpu/stream.h"

namespace onnx_stable {
namespace {

template <class Row, class C>
class AlongStream {
 public:
  static bool suits(const Problem& problem) {
    const Walk& reduced = problem.reduced;
    return is_stored_as<C>(problem.type) && reduced.is_contiguous(0) && problem.kept.rank == 1 &&
           reduced.count >= 2 * width && reduced.count <= 65536;
  }

  static StreamTiles tiles_for(const Problem& problem) {
    return {problem.kept, AlongTile<Row, C>::size_for(problem).rows, 1};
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
      Neighbours others{in_ + ahead,
                        in_ + behind,
                        out_ + (Row::emits ? behind : 0),
                        spread_lane(results_, least(r, previous.rows - 1)),
                        V(-Format<C>::infinity),
                        -ahead & (width - 1),
                        -behind & (width - 1),
                        tail()};
      const Vectors<C> in = vectors_at(offset_of(tile, r));
      const typename Row::Frame frame = spread_lane(frames, least(r, tile.rows - 1));
      sums[r] = sum_terms<Row>(usual, frame, in, others);
      if (length_ % width != 0) {
        const auto fresh = lanes_from<C>(width - length_ % width);
        Row::add(sums[r], frame, select(fresh, V::load(in.a + tail()), V(Row::padding)), V(0));
        others.work(0, 0);
        others.work(tail(), tail());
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

  // The work on the other two tiles that goes with each vector of a row.
  struct Neighbours {
    const C *next, *previous;
    C* out;
    Result result;
    V peak;
    // This much later than the sum's vectors, which puts them on cache lines, and no later than
    // `last`. Neither peaks nor results depend on where vectors begin.
    int64_t next_lead, previous_lead, last;

    OS_INLINE void work(int64_t in_next, int64_t in_previous) {
      constexpr int kBytesAhead = 1024;
      fetch_vector(next + in_next, kBytesAhead);
      peak = larger(V::load(next + in_next), peak);
      if constexpr (Row::emits) {
        fetch_vector(out + in_previous, kBytesAhead);
        Row::emit(result, V::load(previous + in_previous), V(0)).store(out + in_previous);
      }
    }

    template <class>
    OS_INLINE void visit(int64_t, int64_t at) {
      work(least(at + next_lead, last), least(at + previous_lead, last));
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
