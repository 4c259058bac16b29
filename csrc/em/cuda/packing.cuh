// Brings the weight into the order in which lanes read it, and its gradient back. A thread takes a quad of d.
#pragma once

#include "em/cuda/votes.cuh"

namespace hcaps::cuda {

// Calls visit(d in the quad, its place in the caller's weight) for what a packed quad holds.
template <class T, class Visit>
HCAPS_DEVICE void each_weight(const EmArguments<T>& arguments, Index quad, Visit visit) {
  const EmProblem& problem = arguments.problem;
  const Index matrices = quad / arguments.matrix_quads(), inside = quad - matrices * arguments.matrix_quads();
  const int line = inside / problem.outputs, j = inside - Index{line} * problem.outputs,
            in_quads = (problem.in_dim + 3) / 4;
  const int e = line / 4 / in_quads * 4 + line % 4, first_d = line / 4 % in_quads * 4;
  unrolled<4>([&](int d) {
    if (e < problem.out_dim && first_d + d < problem.in_dim) {
      const int in_matrix =
          problem.transposed ? (first_d + d) * problem.out_dim + e : e * problem.in_dim + first_d + d;
      visit(d, (matrices * problem.outputs + j) * problem.out_dim * problem.in_dim + in_matrix);
    }
  });
}

// Also weighs each capsule for the first iteration.
template <class T>
struct EmPackKernel : Bounds<kEmThreads> {
  HCAPS_DEVICE static void run(const EmArguments<T>& arguments) {
    const EmProblem& problem = arguments.problem;
    const Index index = global_thread();
    if (index < problem.weight_inputs() * arguments.matrix_quads()) {
      Quad<T> quad{};
      each_weight(arguments, index,
                  [&](int d, Index at) { quad[d] = read_memory(numbers<T>(problem.weight) + at); });
      write_memory(arguments.weights + index, quad);
    }
    if (index < problem.batch * problem.sample_inputs()) {
      const T coupling = problem.coupling_among<T>(Holders(problem, index).count());
      const T a = read_memory(numbers<T>(problem.a) + index);  // which has no meaning if it is negative
      write_memory(arguments.first_weights + index, a < 0 ? T(NAN) : a * coupling);
    }
  }
};

// Adds the splits, and the positions that share a matrix.
template <class T>
struct EmUnpackKernel : Bounds<kEmThreads> {
  HCAPS_DEVICE static void run(const EmArguments<T>& arguments) {
    const EmProblem& problem = arguments.problem;
    const Index index = global_thread(), quads = problem.weight_inputs() * arguments.matrix_quads();
    if (index < quads) {
      const int parts = arguments.splits * (problem.shares_positions ? problem.positions() : 1);
      const auto sum =
          sum_parts<4>(reinterpret_cast<const T*>(arguments.grad_matrices + index), 4 * quads, parts);
      each_weight(arguments, index,
                  [&](int d, Index at) { write_memory(numbers<T>(problem.grad_weight) + at, sum[d]); });
    }
  }
};

}  // namespace hcaps::cuda
