// Runs the steps of a row op (math/rows.h) over tiles.
#pragma once

#include "cpu/across_stream.h"
#include "cpu/across_tile.h"
#include "cpu/along_stream.h"
#include "cpu/along_tile.h"

namespace onnx_stable {
namespace {

template <template <class, class> class Tiling, class Row, class C>
class RowRunner {
 public:
  RowRunner(const Problem& problem, const Pool& pool)
      : problem_(problem),
        pool_(pool),
        size_(Tile::size_for(problem)),
        tiles_(divide_up(problem.kept.count, size_.rows)),
        spans_(most(1, divide_up(problem.reduced.count, size_.span))),
        groups_(divide_up(size_.rows, V::width)),
        per_task_(items_per_task(size_.rows * size_.span)) {}

  void run() const {
    if (spans_ == 1) return run_whole_rows();
    // Enough tiles at a time to occupy the threads, and few enough to stay in the last cache.
    const int64_t step = most(1, 64 * per_task_ / spans_);
    for (int64_t first = 0; first < tiles_; first += step) {
      run_split_rows(first, least(step, tiles_ - first));
    }
  }

 private:
  using V = Vec<C>;
  using Tile = Tiling<Row, C>;
  using Sums = typename Row::Sums;
  using Result = typename Row::Result;

  TilePlace place_of(int64_t tile, int64_t span) const {
    const int64_t first_row = tile * size_.rows, begin = span * size_.span;
    return {first_row, least(size_.rows, problem_.kept.count - first_row), begin,
            least(size_.span, problem_.reduced.count - begin)};
  }

  static int64_t groups_in(const TilePlace& place) { return divide_up(place.rows, V::width); }

  void write_results(const TilePlace& place, const Result* results) const {
    for (int i = 0; i < 2; ++i) {
      if (!problem_.output[i]) continue;
      C values[kMaxTileRows];
      for (int64_t g = 0; g < groups_in(place); ++g) results[g][i].store(values + g * V::width);
      write(problem_.type, values, place.rows, problem_.output[i], place.first_row);
    }
  }

  void run_whole_rows() const {
    for_ranges(pool_, tiles_, per_task_, [&](int64_t begin, int64_t end) {
      Tile tile(problem_, size_);
      typename Row::Frame frames[kMaxTileRows / V::width];
      Sums sums[kMaxTileRows / V::width];
      Result results[kMaxTileRows / V::width];
      for (int64_t index = begin; index < end; ++index) {
        const TilePlace place = place_of(index, 0);
        const int64_t groups = groups_in(place);
        tile.load(place);
        // A loop per step lets the processor overlap the groups.
        for (int64_t g = 0; g < groups; ++g) {
          frames[g] = Row::frame(Row::has_peak ? tile.peak(g) : V(0));
        }
        for (int64_t g = 0; g < groups; ++g) sums[g] = tile.sums(g, frames[g]);
        finish_groups<Row, C>(frames, sums, groups, results);
        if constexpr (Row::emits) {
          tile.emit(results);
        } else {
          write_results(place, results);
        }
      }
    });
  }

  // Rows too long for one tile: each step is a parallel loop over all spans of `count` tiles.
  void run_split_rows(int64_t first, int64_t count) const {
    Scratch<V> peak_memory(count * spans_ * groups_);
    Scratch<Sums> sum_memory(count * spans_ * groups_);
    Scratch<Result> result_memory(count * groups_);
    V* const peaks = peak_memory.get();
    Sums* const sums = sum_memory.get();
    Result* const results = result_memory.get();
    const auto slot = [&](int64_t t, int64_t span, int64_t g) {
      return (t * groups_ + g) * spans_ + span;
    };
    const auto frame_of = [&](int64_t t, int64_t g) {
      return Row::frame(Row::has_peak ? peaks[slot(t, 0, g)] : V(0));
    };

    enum class Step { Peak, Sum, Emit };
    const auto run_step = [&](Step step) {
      for_ranges(pool_, count * spans_, per_task_, [&](int64_t begin, int64_t end) {
        Tile tile(problem_, size_);
        for (int64_t index = begin; index < end; ++index) {
          const int64_t t = index / spans_, span = index % spans_;
          const TilePlace place = place_of(first + t, span);
          tile.load(place);
          for (int64_t g = 0; g < groups_in(place); ++g) {
            if (Row::has_peak && step == Step::Peak) peaks[slot(t, span, g)] = tile.peak(g);
            if (step == Step::Sum) sums[slot(t, span, g)] = tile.sums(g, frame_of(t, g));
          }
          if constexpr (Row::emits) {
            if (step == Step::Emit) tile.emit(results + t * groups_);
          }
        }
      });
    };
    const auto merge_spans = [&](auto* parts, auto merge) {
      for (int64_t t = 0; t < count; ++t) {
        for (int64_t g = 0; g < groups_in(place_of(first + t, 0)); ++g) {
          auto* part = parts + slot(t, 0, g);
          for (int64_t gap = 1; gap < spans_; gap *= 2) {
            for (int64_t i = 0; i + gap < spans_; i += 2 * gap)
              part[i] = merge(part[i], part[i + gap]);
          }
        }
      }
    };

    if constexpr (Row::has_peak) {
      run_step(Step::Peak);
      merge_spans(peaks, [](const V& a, const V& b) { return larger(a, b); });
    }
    run_step(Step::Sum);
    merge_spans(sums, [](const Sums& a, const Sums& b) { return Row::merge(a, b); });
    for (int64_t t = 0; t < count; ++t) {
      const TilePlace place = place_of(first + t, 0);
      for (int64_t g = 0; g < groups_in(place); ++g) {
        const typename Row::Frame frame = frame_of(t, g);
        finish_groups<Row, C>(&frame, sums + slot(t, 0, g), 1, results + t * groups_ + g);
      }
      if constexpr (!Row::emits) write_results(place, results + t * groups_);
    }
    if constexpr (Row::emits) run_step(Step::Emit);
  }

  const Problem& problem_;
  const Pool& pool_;
  const TileSize size_;
  const int64_t tiles_, spans_, groups_, per_task_;
};

// An op without a peak waits on memory, so it emits each row while the first cache still has it.
template <class Row, class C>
OS_NOINLINE void run_row(const C* a, const C* b, C* out, int64_t length) {
  using V = Vec<C>;
  const int64_t last = length - V::width;
  typename Row::Frame frame{};
  auto sums =
      sum_terms<Row, true, C>(false, frame, {a, b, V::width, length / V::width}, Lookahead{});
  if (const int64_t rest = length % V::width) {
    const auto fresh = lanes_from<C>(V::width - rest);
    Row::add(sums, frame, select(fresh, V::load(a + last), V(0)),
             select(fresh, V::load(b + last), V(0)));
  }
  for (int i = 0; i < sums.size; ++i) sums[i] = V(sum_of_lanes(sums[i]));
  const auto result = Row::finish(frame, sums);
  for (int64_t i = 0; i < last; i += V::width) {
    Row::emit(result, V::load(a + i), V::load(b + i)).store(out + i);
  }
  Row::emit(result, V::load(a + last), V::load(b + last)).store(out + last);
}

template <class Row, class C>
void run_rows(const Problem& problem, const Pool& pool) {
  if constexpr (!Row::has_peak) {
    const int64_t length = problem.reduced.count;
    if (is_stored_as<C>(problem.type) && problem.reduced.is_contiguous(0) &&
        8 * Vec<C>::half <= length && length <= 65536) {
      const auto* a = static_cast<const C*>(problem.input[0]);
      const auto* b = static_cast<const C*>(problem.input[1]);
      return for_ranges(pool, problem.kept.count, items_per_task(length), [&](auto row, auto end) {
        for (int64_t at = row * length; at < end * length; at += length) {
          run_row<Row>(a + at, b + at, static_cast<C*>(problem.output[0]) + at, length);
        }
      });
    }
  }
  if constexpr (kSumsExponentials<Row, C>) {
    using Along = AlongStream<Row, C>;
    using Across = AcrossStream<Row, C>;
    if (Along::suits(problem)) return run_stream<Along>(problem, pool);
    if (Across::suits(problem)) return run_stream<Across>(problem, pool);
  }
  constexpr int64_t width = Vec<C>::width;
  const Walk &kept = problem.kept, &reduced = problem.reduced;
  const bool rows_side_by_side = kept.stride[0][0] == 1 && kept.size[0] >= width / 2;
  if (reduced.count < 2 * width || rows_side_by_side) {
    RowRunner<AcrossTile, Row, C>(problem, pool).run();
  } else {
    RowRunner<AlongTile, Row, C>(problem, pool).run();
  }
}

}  // namespace
}  // namespace onnx_stable
