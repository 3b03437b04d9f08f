// LogSoftmax and LogSumExp in their usual layouts, as a stream of tiles.
//
// Finding peaks and writing results wait on memory, and summing waits on arithmetic. So one pass
// sums a tile, finds the peaks of the next and writes the results of the one before.
#pragma once

#include "cpu/passes.h"
#include "cpu/tasks.h"

namespace onnx_stable {
namespace {

struct StreamTile {
  int64_t first_row, rows, offset;
};

// Whole rows. No tile crosses from one run of evenly spaced rows to the next, and the last tile of
// a run also takes what would leave another with under `fewest` rows.
struct StreamTiles {
  const Walk& kept;
  const int64_t rows, per_run, count;

  StreamTiles(const Walk& all, int64_t usual_rows, int64_t fewest)
      : kept(all),
        rows(usual_rows),
        per_run(divide_up(kept.size[0] - fewest + 1, rows)),
        count(kept.count / kept.size[0] * per_run) {}

  StreamTile at(int64_t index) const {
    const int64_t run = kept.size[0], within = index % per_run, start = within * rows;
    const int64_t first_row = index / per_run * run + start;
    return {first_row, within + 1 < per_run ? rows : run - start, kept.offset(0, first_row)};
  }
};

// The address is an integer because it may lie past the end of the tensor.
OS_INLINE void fetch_vector(const void* start, int64_t bytes_on) {
  for (int line = 0; line < 2 * kRegisterBytes; line += 64) {
    __builtin_prefetch((const void*)(uintptr_t(start) + bytes_on + line));
  }
}

template <class Stream>
void run_stream(const Problem& problem, const Pool& pool) {
  const StreamTiles tiles = Stream::tiles_for(problem);
  const int64_t share = items_per_task(tiles.rows * problem.reduced.count);
  int64_t unclaimed = 0;
  const auto claim = [&] { return __atomic_fetch_add(&unclaimed, share, __ATOMIC_RELAXED); };
  // A task's first and last tiles overlap with nothing. So each task goes on claiming tiles until
  // none are left, and the tasks that start after that return at once.
  for_ranges(pool, least(256, divide_up(tiles.count, share)), 1, [&](int64_t, int64_t) {
    int64_t index = claim();
    if (index >= tiles.count) return;
    // The first tile stands in as its own predecessor. Anything written for that is replaced.
    StreamTile tile = tiles.at(index), previous = tile;
    Stream stream(problem, tiles);
    stream.begin(tile);
    while (index < tiles.count) {
      if (++index % share == 0) index = claim();
      const StreamTile next = index < tiles.count ? tiles.at(index) : tile;
      stream.advance(previous, tile, next);
      previous = tile;
      tile = next;
    }
    stream.end(previous);
  });
}

}  // namespace
}  // namespace onnx_stable
