// The activation on its own, forward or backward, a block of capsules at a time.
#pragma once

#include "common/activation.h"
#include "cpu/copies.h"
#include "cpu/tasks.h"

namespace hcaps::cpu::HCAPS_ISA {

// Capsules go into the lanes, so that lengths need no sums across lanes and their roots are vectorised.
template <class T>
void squash_rows(const SquashProblem& problem, Index first, Index rows) {
  using V = Vector<T>;
  constexpr Index kPiece = 64;
  V s[kPiece], grad_v[kPiece];
  const auto read = [&](Index start) {
    const Index count = smaller(kPiece, problem.dim - start), offset = first * problem.dim + start;
    read_tile<1>(reinterpret_cast<T*>(s), problem.s, offset, problem.dim, rows, count);
    if (problem.grad_v) {
      read_tile<1>(reinterpret_cast<T*>(grad_v), problem.grad_v, offset, problem.dim, rows, count);
    }
  };

  V q{}, dot{};
  for (Index start = 0; start < problem.dim; start += kPiece) {
    read(start);
    V piece_q{}, piece_dot{};
    for (Index n = 0; n < smaller(kPiece, problem.dim - start); n++) {
      piece_q += s[n] * s[n];
      if (problem.grad_v) {
        piece_dot += s[n] * grad_v[n];
      }
    }
    q += piece_q;
    dot += piece_dot;
  }
  V scale, radial{};
  for (int b = 0; b < kLanes<T>; b++) {
    scale[b] = problem.activation.scale<T>(q[b]);
  }
  for (int b = 0; problem.grad_v && b < kLanes<T>; b++) {
    radial[b] = problem.activation.radial<T>(q[b], dot[b]);
  }

  for (Index start = 0; start < problem.dim; start += kPiece) {
    if (problem.dim > kPiece) {
      read(start);
    }
    const Index count = smaller(kPiece, problem.dim - start);
    for (Index n = 0; n < count; n++) {
      s[n] = problem.grad_v ? scale * grad_v[n] + radial * s[n] : scale * s[n];
    }
    write_tile<1>(problem.result, first * problem.dim + start, problem.dim, reinterpret_cast<T*>(s), rows,
                  count);
  }
}

template <class T>
void squash_all(const SquashProblem& problem, int threads) {
  const Index step = round_up(ceil_div(8192, problem.dim), kLanes<T>);
  parallel_for("squash", threads, ceil_div(problem.rows, step), [&](Index task, int) {
    const Index end = smaller(problem.rows, (task + 1) * step);
    for (Index row = task * step; row < end; row += kLanes<T>) {
      squash_rows<T>(problem, row, end - row);
    }
  });
}

}  // namespace hcaps::cpu::HCAPS_ISA
