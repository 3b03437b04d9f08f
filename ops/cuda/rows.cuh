// Runs the steps of a row op (math/rows.h), with a team of threads to a row. Rows that are too
// long or too few for that are cut into segments, and each step becomes a launch of its own.
#pragma once

#include "cuda/elements.cuh"
#include "cuda/team.cuh"

namespace onnx_stable {
namespace {

enum Step { kPeakStep = 1, kSumStep = 2, kFinishStep = 4, kAllSteps = 7 };

template <class Row, class T>
struct RowJob {
  const T *a, *b;
  T *out, *second_out;
  Walk kept, reduced;
  Teams teams;
  bool packed;  // rows are contiguous, at the same offsets in every tensor, and those are aligned
  int steps;
  int64_t segments, segment_length;
  // One per row and segment, from one launch to the next.
  Compute<T>* peaks;
  typename Row::Sums* sums;
};

// One thread's share of elements [begin, end) of a row.
template <class Row, class T>
struct Share {
  const RowJob<Row, T>& job;
  Offsets row;
  int64_t begin, end;

  // Calls visit(a, b) for each element and done(count) after each few. With Writes, what visit
  // returns goes to the output.
  template <bool Writes, class Visit, class Done>
  __device__ __forceinline__ void for_each(Visit visit, Done done) const {
    constexpr int size = Pack<T>::size;
    const int member = job.teams.member(), members = job.teams.size();
    // A packed row has a head before its first aligned address, whole packs, and a tail.
    const int64_t head = job.packed ? least(end - begin, -(row.a + begin) & (size - 1)) : 0;
    const int64_t packs = job.packed ? (end - begin - head) / size : 0;
#pragma unroll 1
    for (int64_t p = member; p < packs; p += members) {
      const int64_t at = row.a + begin + head + p * size;
      const Pack<T> x = load_pack(job.a + at);
      const Pack<T> y = Row::inputs > 1 ? load_pack(job.b + at) : x;
      [[maybe_unused]] Pack<T> result;
#pragma unroll
      for (int e = 0; e < size; ++e) {
        if constexpr (Writes) {
          result.at[e] = narrow<T>(visit(widen(x.at[e]), widen(y.at[e])));
        } else {
          visit(widen(x.at[e]), widen(y.at[e]));
        }
      }
      if constexpr (Writes) store_pack(result, job.out + at);
      done(size);
    }
#pragma unroll 1
    for (int64_t i = member; i < end - begin - packs * size; i += members) {
      const Offsets at = offsets_of(job.reduced, begin + (i < head ? i : i + packs * size));
      const Compute<T> x = widen(job.a[row.a + at.a]);
      const Compute<T> y = Row::inputs > 1 ? widen(job.b[row.b + at.b]) : x;
      if constexpr (Writes) {
        job.out[row.a + at.a] = narrow<T>(visit(x, y));
      } else {
        visit(x, y);
      }
      done(1);
    }
  }
};

template <class Row, class T>
__global__ void __launch_bounds__(kThreads) row_kernel(const __grid_constant__ RowJob<Row, T> job) {
  using C = Compute<T>;
  using Sums = typename Row::Sums;
  const Teams teams = job.teams;
  const int member = teams.member();
  const int64_t units = divide_up(job.kept.count, teams.per_block()) * job.segments;
  // No thread leaves this loop early: those past the last row get an empty share.
  for (int64_t unit = blockIdx.x; unit < units; unit += gridDim.x) {
    const int64_t group = job.segments == 1 ? unit : unit / job.segments;
    const int64_t segment = unit - group * job.segments;
    const int64_t row = group * teams.per_block() + teams.team();
    const bool real = row < job.kept.count;
    const int64_t begin = segment * job.segment_length;
    const Share<Row, T> share{job, offsets_of(job.kept, real ? row : 0), begin,
                              real ? least(job.reduced.count, begin + job.segment_length) : begin};
    const int64_t first_part = row * job.segments, parts = real ? job.segments : 0;
    const bool leads = real && member == 0;

    Tuple<C, 1> peak{{-Format<C>::infinity}};
    if constexpr (Row::has_peak) {
      if (job.steps & kPeakStep) {
        share.template for_each<false>([&](C a, C b) { peak[0] = larger(Row::key(a, b), peak[0]); },
                                       [](int) {});
      } else {
        for (int64_t i = member; i < parts; i += teams.size()) {
          peak[0] = larger(job.peaks[first_part + i], peak[0]);
        }
      }
      peak = teams.combine(peak, LargerPeak{});
      if (job.steps == kPeakStep) {
        if (leads) job.peaks[first_part + segment] = peak[0];
        continue;
      }
    }

    const typename Row::Frame frame = Row::frame(peak[0]);
    Accumulator<Row> own;
    if (job.steps & kSumStep) {
      share.template for_each<false>([&](C a, C b) { Row::add(own.run, frame, a, b); },
                                     [&](int terms) { own.count(terms); });
    } else {
#pragma unroll 1
      for (int64_t i = member; i < parts; i += teams.size()) {
        own.run = Row::merge(own.run, job.sums[first_part + i]);
        own.count(1);
      }
    }
    const Sums sums = teams.combine(own.sums(), [](Sums a, Sums b) { return Row::merge(a, b); });
    if (job.steps == kSumStep) {
      if (leads) job.sums[first_part + segment] = sums;
      continue;
    }

    const typename Row::Result result = Row::finish(frame, sums);
    if constexpr (Row::emits) {
      share.template for_each<true>([&](C a, C b) { return Row::emit(result, a, b); }, [](int) {});
    } else if (leads && segment == 0) {
      if (job.out) job.out[row] = narrow<T>(result[0]);
      if (job.second_out) job.second_out[row] = narrow<T>(result[1]);
    }
  }
}

constexpr int64_t kBlocksToFillAGpu = 1024;

int64_t segments_for(const Problem& problem, Teams teams) {
  const int64_t per_thread = divide_up(problem.reduced.count, teams.size());
  if (per_thread <= 32) return 1;
  const int64_t blocks = divide_up(problem.kept.count, teams.per_block());
  const int64_t to_fill = least(kBlocksToFillAGpu / blocks, per_thread / 16);
  // A thread adds its runs in sequence, so for accuracy it should not have many.
  return least(1024, most(to_fill, divide_up(per_thread, 256)));
}

bool is_packed(const Problem& problem) {
  for (int d = 0; d < problem.kept.rank; ++d) {
    if (problem.kept.stride[0][d] != problem.kept.stride[1][d]) return false;
  }
  return problem.reduced.is_contiguous(0) && problem.reduced.is_contiguous(1) &&
         is_pack_aligned(problem.input[0]) && is_pack_aligned(problem.input[1]) &&
         is_pack_aligned(problem.output[0]);
}

template <class Row, class T>
void run_rows(const Problem& problem, cudaStream_t stream) {
  RowJob<Row, T> job = {};
  job.a = static_cast<const T*>(problem.input[0]);
  job.b = static_cast<const T*>(problem.input[Row::inputs - 1]);
  job.out = static_cast<T*>(problem.output[0]);
  job.second_out = static_cast<T*>(problem.output[1]);
  job.kept = problem.kept;
  job.reduced = problem.reduced;
  job.teams =
      teams_for(problem.reduced.count, problem.kept.stride[0][0] == 1 ? problem.kept.size[0] : 1);
  job.packed = is_packed(problem);
  job.segments = segments_for(problem, job.teams);
  job.segment_length = divide_up(problem.reduced.count, job.segments);
  const int64_t blocks = divide_up(problem.kept.count, job.teams.per_block()) * job.segments;

  const int64_t parts = job.segments == 1 ? 0 : problem.kept.count * job.segments;
  const Scratch<Compute<T>> peaks(Row::has_peak ? parts : 0, stream);
  const Scratch<typename Row::Sums> sums(parts, stream);
  job.peaks = peaks.get();
  job.sums = sums.get();
  const auto run = [&](int steps) {
    job.steps = steps;
    launch(row_kernel<Row, T>, blocks, stream, job);
  };
  if (job.segments == 1) return run(kAllSteps);
  if (Row::has_peak) run(kPeakStep);
  run(kSumStep);
  run(kFinishStep);
}

}  // namespace
}  // namespace onnx_stable
