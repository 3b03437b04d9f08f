#pragma once

#include "cpu/tasks.h"
#include "cpu/transfer.h"
#include "cpu/wide_vec.h"

namespace onnx_stable {
namespace {

template <class Function, class = void>
constexpr bool kHasQuickForm = false;
template <class Function>
constexpr bool kHasQuickForm<Function, std::void_t<decltype(Function::quick_limit)>> = true;

// `count` is a multiple of the vector width.
template <class Function, class C>
OS_NOINLINE void map_vectors(const C* a, const C* b, C* out, int64_t count) {
  using V = WideVec<C>;
  if constexpr (kHasQuickForm<Function>) {
    const V limit(Function::quick_limit);
    V widest(0);
    for (int64_t i = 0; i < count; i += V::width) {
      widest = larger(magnitude(V::load(b + i)), widest);
      Function::quick(V::load(a + i), V::load(b + i)).store(out + i);
    }
    if (!any(widest > limit)) return;
    // Only the elements past the limit are replaced, so none depends on its neighbours.
    for (int64_t i = 0; i < count; i += V::width) {
      const V x = V::load(b + i);
      select(magnitude(x) > limit, Function::apply(V::load(a + i), x), V::load(out + i))
          .store(out + i);
    }
  } else {
    for (int64_t i = 0; i < count; i += V::width) {
      Function::apply(V::load(a + i), V::load(b + i)).store(out + i);
    }
  }
}

// A stretch of an input as whole vectors, where it lies or else in `room`.
template <class C>
OS_INLINE const C* padded_input(const Problem& problem, int input, const Stretch& stretch,
                                C* room) {
  const int64_t padded = round_up(stretch.count, WideVec<C>::width);
  if (stretch.count == padded && is_direct<C>(problem.type, stretch)) {
    return static_cast<const C*>(problem.input[input]) + stretch.first_offset();
  }
  read(problem.type, problem.input[input], stretch, room);
  fill(room, stretch.count, padded, C(0));
  return room;
}

template <class C>
void run_elementwise(const Problem& problem, const Pool& pool, int inputs,
                     void (*map)(const C*, const C*, C*, int64_t)) {
  constexpr int64_t kBlock = 1024;
  for_ranges(pool, problem.kept.count, kElementsPerTask, [&](int64_t begin, int64_t end) {
    alignas(64) C staged[3][kBlock];
    for (; begin < end; begin += kBlock) {
      const int64_t count = least(kBlock, end - begin), padded = round_up(count, WideVec<C>::width);
      const C* in[2];
      for (int i = 0; i < inputs; ++i) {
        in[i] = padded_input(problem, i, {problem.kept, i, 0, begin, count}, staged[i]);
      }
      if (count == padded && is_stored_as<C>(problem.type)) {
        map(in[0], in[inputs - 1], static_cast<C*>(problem.output[0]) + begin, count);
      } else {
        map(in[0], in[inputs - 1], staged[2], padded);
        write(problem.type, staged[2], count, problem.output[0], begin);
      }
    }
  });
}

}  // namespace
}  // namespace onnx_stable
