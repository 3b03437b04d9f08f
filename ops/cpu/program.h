// Runs a program tile by tile, so that what passes between its steps stays in the first cache.
#pragma once

#include "cpu/elementwise.h"
#include "math/instructions.h"

namespace onnx_stable {
namespace {

template <class Function, int Operands, class C>
void map_step(const C* a, const C* b, const C* c, C* out, int64_t count) {
  using V = WideVec<C>;
  if constexpr (Operands < 3) {
    map_vectors<Function>(a, b, out, count);
  } else {
    for (int64_t i = 0; i < count; i += V::width) {
      Function::apply(V::load(a + i), V::load(b + i), V::load(c + i)).store(out + i);
    }
  }
}

inline Walk walk_of(const Spread& spread) {
  Walk walk;
  walk.rank = spread.rank;
  for (int d = 0; d < spread.rank; ++d) {
    walk.size[d] = spread.size[d];
    walk.stride[0][d] = spread.stride[d];
  }
  return walk;
}

template <class C>
void run_program(const Problem& problem, const Pool& pool) {
#define OS_MAP(code, name, operands) map_step<instruction::name, operands, C>,
  static constexpr void (*kMaps[])(const C*, const C*, const C*, C*,
                                   int64_t) = {OS_INSTRUCTIONS(OS_MAP)};
#undef OS_MAP
  constexpr int64_t kTile = 2048 / sizeof(C);
  const Program& program = problem.program;
  Walk walks[Program::kMaxTensors];
  for (int i = 0; i < program.tensors; ++i) walks[i] = walk_of(problem.spreads[i]);

  const int64_t per_task = kElementsPerTask / (program.length > 8 ? 4 : 1);
  for_ranges(pool, problem.kept.count, per_task, [&](int64_t begin, int64_t end) {
    const int64_t tile = least(kTile, round_up(end - begin, WideVec<C>::width));
    Scratch<C> memory(program.slots * tile);
    C* const slots = memory.get();
    const C* values[Program::kMaxSlots];
    for (int i = 0; i < program.slots; ++i) values[i] = slots + i * tile;
    for (int i = program.tensors; i < program.tensors + program.scalars; ++i) {
      C scalar;
      read(problem.type, problem.input[i], 0, 1, &scalar);
      fill(slots + i * tile, 0, tile, scalar);
    }

    for (; begin < end; begin += tile) {
      const int64_t count = least(tile, end - begin), padded = round_up(count, WideVec<C>::width);
      for (int i = 0; i < program.tensors; ++i) {
        values[i] = padded_input(problem, i, {walks[i], 0, 0, begin, count}, slots + i * tile);
      }
      const bool direct = count == padded && is_stored_as<C>(problem.type);
      C* out = nullptr;
      for (int i = 0; i < program.length; ++i) {
        const Program::Step& step = program.steps[i];
        out = direct && i + 1 == program.length ? static_cast<C*>(problem.output[0]) + begin
                                                : slots + step.result * tile;
        kMaps[step.code](values[step.operand[0]], values[step.operand[1]], values[step.operand[2]],
                         out, padded);
      }
      if (!direct) write(problem.type, out, count, problem.output[0], begin);
    }
  });
}

}  // namespace
}  // namespace onnx_stable
