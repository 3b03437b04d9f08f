// A stream (stream.h) with one row per lane, for short rows along any axis but the last.
//
// Sums run down a group of rows, which in the tensor would touch another page with every vector.
// So they read a copy of the tile, and the tensor is read and written one line after another.
#pragma once

#include "cpu/stream.h"
#include "cpu/transfer.h"

namespace onnx_stable {
namespace {

template <class Row, class C>
class AcrossStream {
 public:
  static bool suits(const Problem& problem) {
    const Walk &kept = problem.kept, &reduced = problem.reduced;
    return is_stored_as<C>(problem.type) && reduced.rank == 1 && reduced.count > 0 &&
           reduced.count <= kBlockLength && kept.stride[0][0] == 1 && kept.size[0] >= 3 * width;
  }

  // Of nearly equal size, because every tile costs as much as the largest.
  static StreamTiles tiles_for(const Problem& problem) {
    const int64_t fitting = 16384 / (problem.reduced.count * width), run = problem.kept.size[0];
    const int64_t longest = least(kMostGroups - 1, most(8, fitting)) * width;
    return {problem.kept, round_up(divide_up(run, divide_up(run, longest)), width), width};
  }

  AcrossStream(const Problem& problem, const StreamTiles& tiles)
      : in_(static_cast<const C*>(problem.input[0])),
        out_(static_cast<C*>(problem.output[0])),
        length_(problem.reduced.count),
        stride_(problem.reduced.stride[0][0]),
        groups_(divide_up(most(tiles.rows, tiles.at(tiles.per_run - 1).rows), width)),
        memory_(2 * vectors() * width),
        summed_(memory_.get()),
        swept_(summed_ + vectors() * width) {}

  OS_NOINLINE void begin(const StreamTile& tile) {
    Sweep sweep = sweep_of(tile, tile);
    for (int64_t i = 0; i < vectors(); ++i) sweep.template step<false>();
    memcpy(summed_, swept_, vectors() * sizeof(V));
    for (int64_t g = 0; g < groups_; ++g) results_[g] = {{V(0), V(0)}};
  }

  // Takes the peaks of `tile` and the results of `previous`, and leaves those of `next` and `tile`.
  OS_NOINLINE void advance(const StreamTile previous, const StreamTile tile,
                           const StreamTile next) {
    typename Row::Frame frames[kMostGroups];
    typename Row::Sums sums[kMostGroups];
    bool usual = true;
    for (int64_t g = 0; g < groups_; ++g) {
      frames[g] = Row::frame(peaks_[g]);
      usual &= is_usual<Row>(frames[g]);
    }
    Sweep sweep = sweep_of(previous, next);
    for (int64_t g = 0; g < groups_; ++g) {
      const C* group = summed_ + g * length_ * width;
      const typename Row::Frame frame = frames[g];
      sums[g] = sum_terms<Row>(usual, frame, Vectors<C>{group, group, width, length_}, sweep);
    }
    std::swap(summed_, swept_);
    finish_groups<Row, C>(frames, sums, groups_, results_);
    for (int64_t g = 0; !Row::emits && g < groups_; ++g) {
      results_[g][0].store(out_ + tile.first_row + least(g * width, tile.rows - width));
    }
  }

  OS_NOINLINE void end(const StreamTile& tile) {
    Sweep sweep = sweep_of(tile, tile);
    for (int64_t i = 0; Row::emits && i < vectors(); ++i) sweep.template step<Row::emits>();
  }

 private:
  using V = Vec<C>;
  using Result = typename Row::Result;
  static constexpr int64_t width = V::width;
  static constexpr int64_t kMostGroups = 25;

  // Writes the previous tile out of `copy` and reads the next into it, a vector at each step.
  // A tile's last group overlaps the one before, and stands in for any groups past it.
  struct Sweep {
    const C* in;
    C *out, *copy;
    V* peaks;
    const Result* results;
    int64_t stride, groups, length, last_in, last_out;
    int64_t group = 0, line = 0;

    template <bool Emits>
    OS_INLINE void step() {
      const C* from = in + line * stride + least(group * width, last_in);
      C* held = copy + (group * length + line) * width;
      fetch_vector(from, stride * sizeof(C));
      const V x = V::load(from);
      peaks[group] = larger(x, peaks[group]);
      if constexpr (Emits) {
        C* to = out + line * stride + least(group * width, last_out);
        fetch_vector(to, stride * sizeof(C));
        Row::emit(results[group], V::load(held), V(0)).store(to);
      }
      x.store(held);
      if (++group == groups) {
        group = 0;
        ++line;
      }
    }

    template <class>
    OS_INLINE void visit(int64_t, int64_t) {
      step<Row::emits>();
    }

    OS_INLINE void after_run(int64_t) const {}
  };

  // Also starts the peaks afresh.
  OS_INLINE Sweep sweep_of(const StreamTile& previous, const StreamTile& next) {
    for (int64_t g = 0; g < groups_; ++g) peaks_[g] = V(-Format<C>::infinity);
    C* const out = out_ + (Row::emits ? previous.offset : 0);
    const int64_t last_in = next.rows - width, last_out = previous.rows - width;
    const C* const in = in_ + next.offset;
    return {in, out, swept_, peaks_, results_, stride_, groups_, length_, last_in, last_out};
  }

  OS_INLINE int64_t vectors() const { return groups_ * length_; }

  const C* const in_;
  C* const out_;
  const int64_t length_, stride_, groups_;
  Scratch<C> memory_;
  C *summed_, *swept_;  // copies of two tiles, group by group
  V peaks_[kMostGroups];
  Result results_[kMostGroups];
};

}  // namespace
}  // namespace onnx_stable
