// LogSoftmax and LogSumExp in their usual layouts, straight from the tensor's memory.
//
// Finding peaks and writing results wait on memory, and summing waits on arithmetic. So one loop
// sums a tile, finds the peaks of the next and writes the results of the one before.
#pragma once

#include "cpu/along_tile.h"

namespace onnx_stable {
namespace {

// `Along` and its opposite are as in along_tile.h and across_tile.h. A tile is made of strands,
// each a series of vectors: one row if Along, and otherwise one row per lane.
template <class Row, class C, bool Along>
class StreamedRows {
 public:
  static bool suits(const Problem& problem) {
    const Walk &kept = problem.kept, &reduced = problem.reduced;
    if (!is_stored_as<C>(problem.type) || reduced.rank != 1) return false;
    if (Along) {
      return reduced.is_contiguous(0) && kept.rank == 1 && reduced.count >= 2 * width &&
             reduced.count <= 65536;
    }
    return kept.stride[0][0] == 1 && kept.size[0] >= 3 * width && reduced.count > 0 &&
           reduced.count <= kBlockLength;
  }

  static void run(const Problem& problem, const Pool& pool) {
    const StreamedRows rows(problem);
    // A task's first and last tiles overlap with nothing. So each task goes on claiming tiles
    // until none are left, and the tasks that start after that return at once.
    const int64_t share = items_per_task(rows.tile_rows_ * problem.reduced.count);
    int64_t unclaimed = 0;
    for_ranges(pool, least(256, divide_up(rows.tiles_, share)), 1,
               [&](int64_t, int64_t) { rows.run_tiles(&unclaimed, share); });
  }

 private:
  using V = Vec<C>;
  using Result = typename Row::Result;
  static constexpr int64_t width = V::width;
  static constexpr int64_t kStrands = Along ? width : 24;
  // Across, the last tile of a run also takes the rows that would not fill a vector.
  static constexpr int64_t kMaxStrands = kStrands + !Along;
  static constexpr int64_t kMaxGroups = Along ? 1 : kMaxStrands;

  struct Tile {
    int64_t first_row, rows, offset;

    OS_INLINE int64_t strands() const { return Along ? rows : divide_up(rows, width); }
    OS_INLINE int64_t groups() const { return divide_up(rows, width); }
    // Past the last strand, the last one again. Across, the last one overlaps the one before.
    OS_INLINE int64_t row_of(int64_t strand) const {
      return Along ? least(strand, rows - 1) : least(strand * width, rows - width);
    }
  };

  // The work on the other two tiles that goes with each vector of a strand.
  struct Neighbours {
    const C *next, *previous;
    C* out;
    Result result;
    V peak;
    // Along, this much later than the sum's vectors, which puts them on cache lines, and no later
    // than `last`. Neither peaks nor results depend on where vectors begin.
    int64_t next_lead, previous_lead, last;

    static OS_INLINE void fetch_beyond(const C* vector) {
      constexpr int ahead = Along ? 1024 : 256;
      for (int line = 0; line < 2 * kRegisterBytes; line += 64) {
        __builtin_prefetch((const void*)(uintptr_t(vector) + ahead + line));
      }
    }

    OS_INLINE void work(int64_t in_next, int64_t in_previous) {
      fetch_beyond(next + in_next);
      peak = larger(V::load(next + in_next), peak);
      if constexpr (Row::emits) {
        fetch_beyond(out + in_previous);
        Row::emit(result, V::load(previous + in_previous), V(0)).store(out + in_previous);
      }
    }

    template <class>
    OS_INLINE void visit(int64_t, int64_t at) {
      if (!Along) return work(at, at);
      work(least(at + next_lead, last), least(at + previous_lead, last));
    }
  };

  explicit StreamedRows(const Problem& problem)
      : problem_(problem),
        in_(static_cast<const C*>(problem.input[0])),
        out_(static_cast<C*>(problem.output[0])),
        length_(problem.reduced.count),
        run_(problem.kept.size[0]),
        tile_rows_(Along ? AlongTile<Row, C>::size_for(problem).rows : kStrands * width),
        tiles_per_run_(divide_up(Along ? run_ : run_ - width + 1, tile_rows_)),
        tiles_(problem.kept.count / run_ * tiles_per_run_) {}

  Tile tile_at(int64_t index) const {
    const int64_t run = index / tiles_per_run_, within = index % tiles_per_run_;
    const int64_t start = within * tile_rows_, first_row = run * run_ + start;
    const int64_t rows = within + 1 < tiles_per_run_ ? tile_rows_ : run_ - start;
    return {first_row, rows, problem_.kept.offset(0, first_row)};
  }

  OS_INLINE int64_t offset_of(const Tile& tile, int64_t strand) const {
    return tile.offset + tile.row_of(strand) * (Along ? length_ : 1);
  }

  OS_INLINE Vectors<C> vectors_at(int64_t offset) const {
    if (Along) return {in_ + offset, in_ + offset, width, length_ / width};
    return {in_ + offset, in_ + offset, problem_.reduced.stride[0][0], length_};
  }

  // A row's last vector, which overlaps the one before.
  OS_INLINE bool has_tail() const { return Along && length_ % width != 0; }
  OS_INLINE int64_t tail() const { return length_ - width; }

  template <class Values>
  static OS_INLINE Values for_strand(const Values* groups, const Tile& tile, int64_t strand) {
    const int64_t last = least(strand, tile.strands() - 1);
    return Along ? spread_lane(groups[0], last) : groups[last];
  }

  OS_NOINLINE void find_peaks(const Tile& tile, Tuple<V, 1>* peaks) const {
    for (int64_t s = 0; s < tile.strands(); ++s) {
      const Vectors<C> in = vectors_at(offset_of(tile, s));
      peaks[s][0] = largest_key<Row>(in);
      if (has_tail()) peaks[s][0] = larger(V::load(in.a + tail()), peaks[s][0]);
    }
  }

  OS_NOINLINE void emit(const Tile& tile, const Result* results) const {
    for (int64_t s = 0; s < tile.strands(); ++s) {
      const int64_t offset = offset_of(tile, s);
      const Vectors<C> in = vectors_at(offset);
      Result result = for_strand(results, tile, s);
      const auto put = [&](int64_t at) {
        Row::emit(result, V::load(in.a + at), V(0)).store(out_ + offset + at);
      };
      for (int64_t i = 0; i < in.count; ++i) put(i * in.stride);
      if (has_tail()) put(tail());
    }
  }

  void write_results(const Tile& tile, const Result* results) const {
    for (int64_t r = 0; Along && r < tile.rows; ++r)
      out_[tile.first_row + r] = results[0][0].lane(r);
    for (int64_t s = 0; !Along && s < tile.strands(); ++s) {
      results[s][0].store(out_ + tile.first_row + tile.row_of(s));
    }
  }

  // Takes the peaks of `tile` and the results of `previous`, and leaves those of `next` and `tile`.
  OS_NOINLINE void advance(const Tile previous, const Tile tile, const Tile next,
                           Tuple<V, 1>* peaks, Result* results) const {
    typename Row::Frame frames[kMaxGroups];
    typename Row::Sums sums[kMaxStrands];
    if constexpr (Along) {
      for (int64_t r = tile.rows; r < width; ++r) peaks[r][0] = V(0);
      peaks[0] = fold_lanes(
          peaks, [](const auto& a, const auto& b) { return Tuple<V, 1>{{larger(a[0], b[0])}}; });
    }
    bool usual = true;
    for (int64_t g = 0; g < tile.groups(); ++g) {
      frames[g] = Row::frame(peaks[g][0]);
      usual &= is_usual<Row>(frames[g]);
    }

    const int64_t strands = most(tile.strands(), most(previous.strands(), next.strands()));
    for (int64_t s = 0; s < strands; ++s) {
      const int64_t ahead = offset_of(next, s), behind = offset_of(previous, s);
      Neighbours others{in_ + ahead,
                        in_ + behind,
                        out_ + (Row::emits ? behind : 0),
                        for_strand(results, previous, s),
                        V(-Format<C>::infinity),
                        -ahead & (width - 1),
                        -behind & (width - 1),
                        tail()};
      const Vectors<C> in = vectors_at(offset_of(tile, s));
      typename Row::Frame frame = for_strand(frames, tile, s);
      sums[s] = sum_terms<Row>(usual, frame, in, others);
      if (has_tail()) {
        const auto fresh = lanes_from<C>(width - length_ % width);
        Row::add(sums[s], frame, select(fresh, V::load(in.a + tail()), V(Row::padding)), V(0));
        others.work(0, 0);
        others.work(tail(), tail());
      }
      peaks[s][0] = others.peak;
    }

    if constexpr (Along) {
      for (int64_t r = tile.rows; r < width; ++r) sums[r] = Row::none();
      sums[0] = fold_lanes(sums, [](const auto& a, const auto& b) { return Row::merge(a, b); });
    }
    finish_groups<Row, C>(frames, sums, tile.groups(), results);
  }

  void run_tiles(int64_t* unclaimed, int64_t share) const {
    int64_t index = __atomic_fetch_add(unclaimed, share, __ATOMIC_RELAXED);
    if (index >= tiles_) return;
    Tuple<V, 1> peaks[kMaxStrands];
    // The first tile stands in as its own predecessor. What that writes is replaced a step later.
    Tile tile = tile_at(index), previous = tile;
    Result results[kMaxGroups];
    for (Result& result : results) result = {{V(0), V(0)}};
    find_peaks(tile, peaks);
    while (index < tiles_) {
      if (++index % share == 0) index = __atomic_fetch_add(unclaimed, share, __ATOMIC_RELAXED);
      const Tile next = index < tiles_ ? tile_at(index) : tile;
      advance(previous, tile, next, peaks, results);
      if constexpr (!Row::emits) write_results(tile, results);
      previous = tile;
      tile = next;
    }
    if constexpr (Row::emits) emit(previous, results);
  }

  const Problem& problem_;
  const C* const in_;
  C* const out_;
  const int64_t length_;
  const int64_t run_;  // how many rows in a row are evenly spaced; no tile crosses two runs
  const int64_t tile_rows_, tiles_per_run_, tiles_;
};

}  // namespace
}  // namespace onnx_stable
