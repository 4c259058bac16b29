// The votes of long vectors, stored for a part of the batch. Rebuilding them would take D multiply-adds in
// each sweep, and would stream the whole weight for each window. Here the part's windows share each load of a
// matrix.
#pragma once

#include <utility>

#include "em/cpu/part.h"

namespace hcaps::cpu::HCAPS_ISA {

template <class Part>
class EmStoredVotes {
  using T = typename Part::T;
  using V = typename Part::V;
  static constexpr int kUses = 32;  // of a matrix at a time, which also keeps a long sum accurate

 public:
  static bool suits(const EmProblem& problem) {
    return !Part::kSide && problem.rows == 1 && problem.in_dim >= 24;
  }
  static Index samples_at_a_time(const EmProblem& problem) {
    const Index uses = problem.sample_windows() * problem.window_inputs() / problem.weight_inputs();
    return smaller(ceil_div(kUses, uses), problem.batch);
  }

  explicit EmStoredVotes(const Part& part) : part_(part), problem_(part.problem) {}

  void form() const {
    parallel_for("votes", part_.threads, problem_.weight_inputs(), [&](Index matrices, int) {
      each_run_of_uses(matrices, [&](const Uses& uses, bool) {
        for (int vector = 0; vector < part_.vectors_across; vector++) {
          for (int first = 0; first < problem_.out_dim; first += 2) {
            form_two_components(uses, matrices, vector, first);
          }
        }
      });
    });
  }

  // From the votes' gradients, which have taken their place. A task has the capsules of one type.
  void contract() const {
    parallel_for("contract", part_.threads, problem_.types, [&](Index type, int) {
      for (Index matrices = type; matrices < problem_.weight_inputs(); matrices += problem_.types) {
        each_run_of_uses(matrices, [&](const Uses& uses, bool is_first) {
          for (int output = 0; output < problem_.outputs; output++) {
            contract_output(uses, matrices, output, is_first && part_.samples.begin == 0);
          }
        });
      }
    });
  }

 private:
  // Inputs of windows that have the same matrices.
  struct Uses {
    int count = 0;
    Index poses[kUses];
    V* votes[kUses];  // at the first vector of outputs
  };

  template <class Body>
  void each_run_of_uses(Index matrices, const Body& body) const {
    Uses uses;
    bool is_first = true;
    const Index windows = problem_.sample_windows();
    for (Index window = part_.samples.begin * windows; window < part_.samples.end * windows; window++) {
      for (Index input = matrices; input < problem_.window_inputs(); input += problem_.weight_inputs()) {
        if (uses.count == kUses) {
          body(uses, std::exchange(is_first, false));
          uses.count = 0;
        }
        uses.poses[uses.count] = (problem_.corner(window) + part_.slots[input].capsule) * problem_.in_dim;
        uses.votes[uses.count++] = part_.stored_votes_of(window, 0) + input * problem_.out_dim;
      }
    }
    body(uses, is_first);
  }

  Index vector_pitch() const { return problem_.window_inputs() * problem_.out_dim; }
  Index matrix_offset(Index matrices, int output) const {
    return (matrices * problem_.outputs + output) * part_.matrix_size();
  }

  // Calls store(m, n, the sum over k of left(m, k) right(k, n)) for two columns n of vectors.
  template <class Left, class Right, class Store>
  HCAPS_INLINE static void multiply(int height, int depth, Left left, Right right, Store store) {
    for (int top = 0; top < height; top += 4) {
      V sums[4][2] = {};
      for (int k = 0; k < depth; k++) {
        const V pair[2] = {right(k, 0), right(k, 1)};
        Part::template each<8>(0, [&](int at) HCAPS_LAMBDA {
          sums[at / 2][at % 2] += left(smaller(top + at / 2, height - 1), k) * pair[at % 2];
        });
      }
      Part::template each<8>(0, [&](int at) HCAPS_LAMBDA {
        if (top + at / 2 < height) {
          store(top + at / 2, at % 2, sums[at / 2][at % 2]);
        }
      });
    }
  }

  HCAPS_NOINLINE void form_two_components(const Uses& uses, Index matrices, int vector, int first) const {
    const int in_dim = problem_.in_dim, count = smaller(2, problem_.out_dim - first);
    const T* u = Part::numbers(problem_.u);
    const Index at = vector * vector_pitch() + first;
    V tile[2 * kMaxCapsuleDim];
    read_tile(reinterpret_cast<T*>(tile), 1,
              {problem_.weight, matrix_offset(matrices, vector * kLanes<T>) + first * in_dim,
               part_.matrix_size(), part_.lanes_of(vector), count * in_dim});
    const V* rows[2] = {tile, tile + (count - 1) * in_dim};
    multiply(
        uses.count, in_dim, [&](int use, int d) HCAPS_LAMBDA { return u[uses.poses[use] + d]; },
        [&](int d, int e) HCAPS_LAMBDA { return rows[e][d]; },
        [&](int use, int e, V vote) HCAPS_LAMBDA { uses.votes[use][at + smaller(e, count - 1)] = vote; });
  }

  // Here d lies in the lanes, as it does in the caller's tensors.
  HCAPS_NOINLINE void contract_output(const Uses& uses, Index matrices, int output, bool starts_sums) const {
    const int in_dim = problem_.in_dim, out_dim = problem_.out_dim;
    const Index offset = matrix_offset(matrices, output);
    T grad_votes[kUses][kMaxCapsuleDim];
    for (int use = 0; use < uses.count; use++) {
      for (int e = 0; e < out_dim; e++) {
        grad_votes[use][e] = uses.votes[use][output / kLanes<T> * vector_pitch() + e][output % kLanes<T>];
      }
    }
    const auto contract = [&](int d, int width) HCAPS_LAMBDA {
      const auto lanes = [=](int n) HCAPS_LAMBDA { return clamp(width - n * kLanes<T>, 0, kLanes<T>); };
      const auto read = [&](const T* row, int n) HCAPS_LAMBDA {
        return lanes(n) ? load_first(row + d + n * kLanes<T>, lanes(n)) : V{};
      };
      const auto add = [&](T* row, int n, V sum, bool starts) HCAPS_LAMBDA {
        if (lanes(n)) {
          store_first(row + d + n * kLanes<T>, starts ? sum : sum + read(row, n), lanes(n));
        }
      };
      if (T* grad_weight = Part::numbers(problem_.grad_weight)) {
        multiply(
            out_dim, uses.count, [&](int e, int use) HCAPS_LAMBDA { return grad_votes[use][e]; },
            [&, u = Part::numbers(problem_.u)](int use, int n)
                HCAPS_LAMBDA { return read(u + uses.poses[use], n); },
            [&](int e, int n, V sum)
                HCAPS_LAMBDA { add(grad_weight + offset + e * in_dim, n, sum, starts_sums); });
      }
      if (T* grad_u = Part::numbers(problem_.grad_u)) {
        multiply(
            uses.count, out_dim, [&](int use, int e) HCAPS_LAMBDA { return grad_votes[use][e]; },
            [&, matrix = Part::numbers(problem_.weight) + offset](int e, int n)
                HCAPS_LAMBDA { return read(matrix + e * in_dim, n); },
            [&](int use, int n, V sum) HCAPS_LAMBDA { add(grad_u + uses.poses[use], n, sum, false); });
      }
    };
    int d = 0;
    for (; d + 2 * kLanes<T> <= in_dim; d += 2 * kLanes<T>) {
      contract(d, 2 * kLanes<T>);
    }
    if (d < in_dim) {
      contract(d, in_dim - d);
    }
  }

  const Part& part_;
  const EmProblem& problem_;
};

}  // namespace hcaps::cpu::HCAPS_ISA
