// The gradient of each vote of a window, contracted at once into those of its pose and its matrix.
#pragma once

#include "em/cpu/part.h"

namespace hcaps::cpu::HCAPS_ISA {

// `View` is a window at one vector of outputs, and gives the votes.
template <class View>
class EmVoteGradients {
  using Part = typename View::Part;
  using T = typename Part::T;
  using V = typename Part::V;

 public:
  explicit EmVoteGradients(const Part& part) : part_(part), problem_(part.problem) {}

  // For every `step`-th input from `first` on. sums_of(slot) is where its matrix's gradient is summed.
  template <class SumsOf>
  void add(const View& view, Index first, Index step, const SumsOf& sums_of) const {
    problem_.iterations > 2 ? add_inputs<true>(view, first, step, sums_of)
                            : add_inputs<false>(view, first, step, sums_of);
  }

 private:
  // One iteration's operands, at a window and a vector of outputs.
  struct Round {
    const V *centre, *logit_curvature, *slope, *curvature, *constant;
    const T *couplings, *grad_logits;  // the latter are the next iteration's
  };
  HCAPS_INLINE Round round(int r, Index window, int vector) const {
    const Gaussian<T> fit = part_.history.gaussian(r, window, vector);
    const Quadratic<T> gradient = part_.history.gradient(r, window, vector);
    return {vectors(fit.centre),
            vectors(fit.logit.curvature),
            vectors(gradient.slope),
            vectors(gradient.curvature),
            vectors(gradient.constant),
            part_.couplings(r, window),
            r < problem_.last() ? part_.history.grad_plane(r + 1, window) : nullptr};
  }

  template <bool HasMiddle, class SumsOf>
  HCAPS_NOINLINE void add_inputs(const View view, Index first, Index step, const SumsOf sums_of) const {
    const Index window = view.window, corner = view.activations - Part::numbers(problem_.a),
                types = problem_.types;
    const int vector = view.vector;
    const int last = problem_.last();
    // Under a branch, the compiler would put this gradient's terms off, and spill their operands.
    T unwanted = 0, *const grad_a = as_base(problem_.grad_a ? Part::numbers(problem_.grad_a) : &unwanted);
    const Index grad_a_step = bool(problem_.grad_a);
    const T* later = vector ? nullptr : part_.later_grad_a(window);
    const Round opening = round(0, window, vector), closing = round(last, window, vector);
    for (Index input = first; input < view.inputs; input += step) {
      const Index capsule = corner + view.slots[input].capsule;
      // The next window's capsule lies too far on for a processor to foresee.
      for (const T* poses : {Part::numbers(problem_.u), Part::numbers(problem_.grad_u)}) {
        __builtin_prefetch(poses + (capsule + problem_.across.stride * types) * part_.pose_size());
      }
      const V first_weight = view.vote_weights(nullptr, input);
      const V twice_grad_logit = last ? 2 * read_and_look_ahead(view, opening.grad_logits, input) : V{};
      const V last_weight =
          last ? view.activation(input) * read_and_look_ahead(view, closing.couplings, input) : V{};
      V votes[Part::kMostComponents], grad_vote[Part::kMostComponents];
      typename Part::template ComponentSum<2> sum;
      V* const kept = as_base(votes);
      // The first and the last iteration, a row at a time, so that the gradients stay in registers.
      part_.each_side(part_.rows(), [&](int row) HCAPS_LAMBDA {
        view.template each_vote<1>(input, row, [&](int n, V vote) HCAPS_LAMBDA {
          const int e = row * part_.out_dim() + n;
          const V x = vote - opening.centre[e], bent = opening.curvature[e] * x,
                  half_way = opening.slope[e] + bent;
          sum.chain(e, e % 2) += half_way * x;
          const V y = vote - closing.centre[e];
          grad_vote[e] = first_weight * (half_way + bent) +
                         twice_grad_logit * (opening.logit_curvature[e] * x) +
                         last_weight * (closing.slope[e] + closing.curvature[e] * (y + y));
          if (HasMiddle) {
            kept[e] = vote;
          }
        });
      });
      const V grad_first_weight = *opening.constant + sum.total();
      grad_a[capsule * grad_a_step] +=
          view.first_coupling(input) * spread_sum<T>(grad_first_weight)[0] + (later ? later[input] : 0);
      for (int r = 1; HasMiddle && r < last; r++) {
        add_to_grad_vote(view, input, round(r, window, vector), as_base(votes), grad_vote);
      }

      if (!Part::kSide && view.stored_votes) {
        part_.each_component(
            [&](int e) HCAPS_LAMBDA { view.stored_votes[input * part_.components() + e] = grad_vote[e]; });
        continue;
      }
      if (problem_.grad_weight) {
        add_to_matrix(sums_of(view.slots[input]), grad_vote, as_base(view.pose(input)));
      }
      if (problem_.grad_u) {
        add_to_pose(Part::numbers(problem_.grad_u) + capsule * part_.pose_size(), grad_vote,
                    as_base(view.matrix(input)));
      }
    }
  }

  HCAPS_INLINE static V read_and_look_ahead(const View& view, const T* plane, Index input) {
    // A task reads one row in many of each plane.
    __builtin_prefetch(plane + (2 * view.inputs + input) * view.outputs + view.first_output);
    return view.read(plane, input);
  }

  HCAPS_INLINE void add_to_grad_vote(const View& view, Index input, const Round& round, const V* votes,
                                     V* grad_vote) const {
    const V weight = view.activation(input) * read_and_look_ahead(view, round.couplings, input);
    const V twice_weight = 2 * weight,
            twice_grad_logit = 2 * read_and_look_ahead(view, round.grad_logits, input);
    part_.each_component([&](int e) HCAPS_LAMBDA {
      const V bend = twice_weight * round.curvature[e] + twice_grad_logit * round.logit_curvature[e];
      grad_vote[e] = grad_vote[e] + weight * round.slope[e] + bend * (votes[e] - round.centre[e]);
    });
  }

  HCAPS_INLINE void add_to_matrix(V* __restrict grad_matrix, const V* grad_vote,
                                  const T* __restrict u) const {
    const int in_dim = part_.in_dim(), out_dim = part_.out_dim();
    part_.each_side(in_dim, [&](int d) HCAPS_LAMBDA {
      part_.each_side(out_dim, [&](int e) HCAPS_LAMBDA {
        V sum = grad_matrix[e * in_dim + d];
        part_.each_side(part_.rows(), [&](int row) HCAPS_LAMBDA {
          sum += grad_vote[row * out_dim + e] * u[row * in_dim + d];
        });
        grad_matrix[e * in_dim + d] = sum;
      });
    });
  }

  HCAPS_INLINE void add_to_pose(T* grad_pose, const V* grad_vote, const V* w) const {
    const int in_dim = part_.in_dim(), out_dim = part_.out_dim(), size = part_.pose_size();
    V by_output[round_up(Part::kMostComponents, kLanes<T>)];
    for (int n = size; n % kLanes<T>; n++) {
      by_output[n] = V{};
    }
    part_.each_side(in_dim, [&](int d) HCAPS_LAMBDA {
      part_.each_side(part_.rows(), [&](int row) HCAPS_LAMBDA {
        V sum{};
        part_.each_side(out_dim,
                        [&](int e) HCAPS_LAMBDA { sum += grad_vote[row * out_dim + e] * w[e * in_dim + d]; });
        by_output[row * in_dim + d] = sum;
      });
    });
    for (int start = 0; start < size; start += kLanes<T>) {
      const V sums = sum_each(reinterpret_cast<V(&)[kLanes<T>]>(by_output[start]));
      const int count = smaller(kLanes<T>, size - start);
      store_first(grad_pose + start, load_first(grad_pose + start, count) + sums, count);
    }
  }

  const Part& part_;
  const EmProblem& problem_;
};

}  // namespace hcaps::cpu::HCAPS_ISA
