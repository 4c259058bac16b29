// The coupling softmax and its backward, over one row that a team of threads shares.
#pragma once

#include "common/history.h"
#include "cuda/teams.cuh"

namespace hcaps::cuda {

HCAPS_DEVICE float exponential(float x) { return fast_exp2(x * 1.44269504f); }
HCAPS_DEVICE double exponential(double x) { return exp(x); }
HCAPS_DEVICE float reciprocal(float x) { return fast_reciprocal(x); }
HCAPS_DEVICE double reciprocal(double x) { return 1 / x; }

// In these two, each(body) calls body(n) for this thread's entries of the row.

// Hands softmax(logit(n)) to write(n, p). A softmax with nothing in it gives zeros.
template <class T, class Team, class Each, class Logit, class Write>
HCAPS_DEVICE void softmax(const Team& team, Each each, bool leaky, Logit logit, Write write) {
  T top = leaky ? 0 : minus_infinity<T>();
  each([&](int n) { top = Larger{}(top, logit(n)); });
  top = team.reduce(top, Larger{});
  if (top == minus_infinity<T>()) {
    top = 0;
  }

  T sum = 0;
  each([&](int n) { sum += exponential(logit(n) - top); });
  sum = team.reduce(sum, Add{}) + (leaky ? exponential(-top) : 0);

  const T scale = sum == 0 ? 0 : reciprocal(sum);
  each([&](int n) { write(n, exponential(logit(n) - top) * scale); });
}

// grad_l = c grad_c - p sum(c grad_c), where c is the softmax p after any late mask.
template <class T, class Team, class Each, class Weighted, class Probability, class Write>
HCAPS_DEVICE void softmax_backward(const Team& team, Each each, Weighted c_times_grad_c,
                                   Probability probability, Write write) {
  T sum = 0;
  each([&](int n) { sum += c_times_grad_c(n); });
  sum = team.reduce(sum, Add{});
  each([&](int n) { write(n, c_times_grad_c(n) - probability(n) * sum); });
}

// A row of a plane in global memory: the outputs of one input, or the inputs of one output.
struct PlaneRow {
  Index sample, other;  // `other` indexes the axis that the softmax does not run over
  Index offset, stride;
  int length;  // 0 for a team without work
};

// Turns a row of iteration r's agreements into couplings or, backward, into the logits' gradient, with every
// option applied.
template <class T, class Team>
HCAPS_DEVICE void couple_row(const Problem& problem, const History<T>& history, int r, const Team& team,
                             const PlaneRow& row) {
  const auto each = [&](auto body) {
    HCAPS_UNROLL_BY(4)
    for (int n = team.rank; n < row.length; n += team.size) {
      body(n);
    }
  };
  const auto input = [&](int n) { return problem.over_inputs ? n : row.other; };
  const auto output = [&](int n) { return problem.over_inputs ? row.other : n; };
  T *probabilities = history.probabilities(r) + row.offset, *couplings = history.couplings(r) + row.offset;

  if (problem.is_backward()) {
    T* gradient = history.grad_logits(r) + row.offset;
    const bool returned = problem.grad_coupling && r == problem.last();
    const auto weighted = [&](int n) {
      const Index pair = (row.sample * problem.inputs + input(n)) * problem.outputs + output(n);
      const T grad_c = gradient[n * row.stride] + (returned ? load<T>(problem.grad_coupling, pair) : 0);
      return couplings[n * row.stride] * grad_c;
    };
    softmax_backward<T>(
        team, each, weighted, [&](int n) { return probabilities[n * row.stride]; },
        [&](int n, T value) { gradient[n * row.stride] = value; });
    return;
  }

  if (problem.has_prior() || r == 0) {
    each([&](int n) {
      const T prior = problem.prior<T>(row.sample, input(n), output(n));
      T& logit = probabilities[n * row.stride];
      logit = r == 0 || prior == minus_infinity<T>() ? prior : prior + logit;
    });
  }
  softmax<T>(
      team, each, problem.leaky, [&](int n) { return probabilities[n * row.stride]; },
      [&](int n, T value) {
        probabilities[n * row.stride] = value;
        if (problem.masks_late()) {
          couplings[n * row.stride] = problem.has_input(row.sample, input(n)) ? value : 0;
        }
      });
}

}  // namespace hcaps::cuda
