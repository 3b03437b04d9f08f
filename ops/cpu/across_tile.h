// Each lane has a row of its own. For short rows, and for rows along any axis but the last.
// The tile is copied into a panel, whose line j holds element j of every row. That transposes
// short rows, and spares strided ones the cache conflicts of a stride that is a power of two.
#pragma once

#include "cpu/passes.h"
#include "cpu/tasks.h"
#include "cpu/transfer.h"
#include "cpu/transpose.h"

namespace onnx_stable {
namespace {

template <class Row, class C>
class AcrossTile {
 public:
  using V = Vec<C>;

  static TileSize size_for(const Problem& problem) {
    const int64_t length = most(1, problem.reduced.count);
    const int64_t span = length <= 512 ? length : 128;
    // Strided rows want long lines for the memory system, and packed ones a panel in the first
    // cache.
    int64_t rows = problem.reduced.is_contiguous(0) ? 128 : kMaxTileRows;
    while (rows * span > kElementsPerTask) rows /= 2;
    return {least(rows, round_up(problem.kept.count, V::width)), span};
  }

  AcrossTile(const Problem& problem, TileSize size)
      : problem_(problem),
        stride_(size.rows + V::width),
        panel_size_(most(size.span, kSquare<C>) * stride_),
        panels_(Row::inputs * panel_size_),
        staged_(panel_size_) {
    for (int i = 0; i < Row::inputs; ++i) {
      panel_[i] = panels_.get() + i * panel_size_;
      packed_[i] = size.span == problem.reduced.count && problem.reduced.is_contiguous(i) &&
                   problem.kept.rank == 1 && problem.kept.stride[i][0] == size.span;
    }
  }

  OS_NOINLINE void load(const TilePlace& place) {
    place_ = place;
    for (int i = 0; i < Row::inputs; ++i) {
      if (packed_[i]) {
        load_packed(i);
      } else {
        load_lines(i);
      }
      ahead_.input[i] = address_of(problem_.type, problem_.input[i], next_offset(i));
    }
    const int64_t output = Row::has_peak ? stretch_of(0, 0).first_offset() : next_offset(0);
    ahead_.output = address_of(problem_.type, problem_.output[0], output);
    ahead_.step = (packed_[0] ? V::width : problem_.reduced.stride[0][0]) * size_of(problem_.type);
    group_bytes_ = (packed_[0] ? place.span : 1) * V::width * size_of(problem_.type);
  }

  OS_INLINE V peak(int64_t group) const { return largest_key<Row>(vectors_of(group)); }

  OS_INLINE typename Row::Sums sums(int64_t group, const typename Row::Frame& frame) const {
    return sum_terms<Row>(is_usual<Row>(frame), frame, vectors_of(group),
                          ahead_.moved(group * group_bytes_));
  }

  OS_NOINLINE void emit(const typename Row::Result* results) {
    if (Row::has_peak && packed_[0] && is_stored_as<C>(problem_.type) &&
        2 * place_.span > V::width && place_.span < V::width) {
      return emit_rows(results);
    }
    const int64_t rows = place_.rows, group_bytes = group_bytes_;
    const bool packed = packed_[0];
    for (int64_t j = 0; j < place_.span; ++j) {
      C* a = panel_[0] + j * stride_;
      const C* b = panel_[Row::inputs - 1] + j * stride_;
      const Stretch stretch = stretch_of(j, 0);
      const bool direct = !packed && rows % V::width == 0 && is_direct<C>(problem_.type, stretch);
      C* out = direct ? static_cast<C*>(problem_.output[0]) + stretch.first_offset() : a;
      Lookahead ahead = ahead_.moved(j * ahead_.step);
      ahead.step = group_bytes;
      for (int64_t at = 0, group = 0; at < rows; at += V::width, ++group) {
        if (!Row::has_peak) ahead.fetch<Row>(group);
        Row::emit(results[group], V::load(a + at), V::load(b + at)).store(out + at);
      }
      if (!direct && !packed) write(problem_.type, out, stretch, problem_.output[0]);
    }
    if (packed) store_packed();
  }

 private:
  OS_INLINE Vectors<C> vectors_of(int64_t group) const {
    const int64_t at = group * V::width;
    return {panel_[0] + at, panel_[Row::inputs - 1] + at, stride_, place_.span};
  }

  OS_INLINE Stretch stretch_of(int64_t j, int operand) const {
    return {problem_.kept, operand, problem_.reduced.offset(operand, place_.begin + j),
            place_.first_row, place_.rows};
  }

  // Where the tile that this thread probably takes next begins.
  int64_t next_offset(int operand) const {
    const bool split = place_.span < problem_.reduced.count;
    return problem_.kept.offset(operand, place_.first_row + (split ? 0 : place_.rows)) +
           problem_.reduced.offset(operand, split ? place_.begin + place_.span : 0);
  }

  int64_t padded_rows() const { return round_up(place_.rows, V::width); }

  void load_lines(int operand) {
    const int64_t rows = place_.rows;
    for (int64_t j = 0; j < place_.span; ++j) {
      C* line = panel_[operand] + j * stride_;
      const Stretch stretch = stretch_of(j, operand);
      if (rows % V::width == 0 && is_direct<C>(problem_.type, stretch)) {
        const C* from = static_cast<const C*>(problem_.input[operand]) + stretch.first_offset();
        for (int64_t at = 0; at < rows; at += V::width) V::load(from + at).store(line + at);
      } else {
        read(problem_.type, problem_.input[operand], stretch, line);
        fill(line, rows, padded_rows(), C(0));
      }
    }
  }

  // Whether the transposition stays inside the tile's own part of the tensor.
  bool transposes_in_place() const {
    return is_stored_as<C>(problem_.type) && place_.span >= kSquare<C> &&
           place_.rows % V::width == 0;
  }

  void load_packed(int operand) {
    const int64_t first = place_.first_row * place_.span, count = place_.rows * place_.span;
    const C* rows;
    if (transposes_in_place()) {
      rows = static_cast<const C*>(problem_.input[operand]) + first;
    } else {
      read(problem_.type, problem_.input[operand], first, count, staged_.get());
      fill(staged_.get(), count, padded_rows() * place_.span + kSquare<C>, C(0));
      rows = staged_.get();
    }
    rows_to_panel(rows, padded_rows(), place_.span, panel_[operand], stride_);
  }

  // A row that nearly fills a vector is cheaper to emit from the tensor than to transpose back.
  // Its vector spills into the next row, which is written after it.
  void emit_rows(const typename Row::Result* results) const {
    const int64_t length = place_.span, last = place_.rows - 1;
    const C* in = static_cast<const C*>(problem_.input[0]) + place_.first_row * length;
    C* out = static_cast<C*>(problem_.output[0]) + place_.first_row * length;
    const auto of_row = [&](uint64_t r, V x) {
      return Row::emit(spread_lane(results[r / V::width], r % V::width), x, x);
    };
    for (int64_t r = 0; r < last; ++r) of_row(r, V::load(in + r * length)).store(out + r * length);
    C row[V::width] = {};
    memcpy(row, in + last * length, length * sizeof(C));
    of_row(last, V::load(row)).store(row);
    memcpy(out + last * length, row, length * sizeof(C));
  }

  void store_packed() {
    const int64_t first = place_.first_row * place_.span;
    const bool direct = transposes_in_place();
    C* rows = direct ? static_cast<C*>(problem_.output[0]) + first : staged_.get();
    panel_to_rows(panel_[0], stride_, padded_rows(), place_.span, rows);
    if (!direct) write(problem_.type, rows, place_.rows * place_.span, problem_.output[0], first);
  }

  const Problem& problem_;
  const int64_t stride_, panel_size_;
  Scratch<C> panels_, staged_;
  C* panel_[Row::inputs];
  bool packed_[Row::inputs];  // the operand holds whole rows, one after the other
  TilePlace place_;
  Lookahead ahead_{};
  int64_t group_bytes_;
};

}  // namespace
}  // namespace onnx_stable
