// The order of EM routing's steps, for every device. With x = vote - centre:
//
//   logits(r)            l_r = the quadratic of Gaussian r - 1
//   couple(r)            c_r = softmax(l_r)
//   fit(r)               the weights a c_r give a count and the votes' Moments; then OutputFit
//   fit_backward(r)      sums of grad_l_(r+1) times 1, x and x^2; then OutputFit gives the quadratic g_r
//   grad_weights(r)      grad_w_r = g_r(vote)
//   couple_backward(r)   grad_a += sum of c_r grad_w_r;  grad_l_r = a c_r (grad_w_r - that sum)
//   gradients()          grad_vote = sum over r of a c_r g_r'(vote) + grad_l_(r+1) l_(r+1)'(vote), into
//                        u and W; and the first iteration's part of grad_a
#pragma once

#include "em/problem.h"

namespace hcaps {

// The batch goes through in parts of this many samples, so that the backward pass's planes stay small.
inline Index samples_at_a_time(const EmProblem& problem, Index least_pairs, Index most_pairs) {
  const Index sample_pairs = problem.sample_windows() * problem.window_inputs() * problem.outputs;
  const Index pairs = clamp(problem.batch * sample_pairs / 4, least_pairs, most_pairs);
  return clamp(pairs / sample_pairs, 1, problem.batch);
}

// All steps of one pass but `gradients`.
template <class Steps>
void run_iterations(const EmProblem& problem, Steps& steps) {
  if (!problem.is_backward()) {
    steps.fit(0);
    for (int r = 1; r < problem.iterations; r++) {
      steps.logits(r);
      steps.couple(r);
      steps.fit(r);
    }
    return;
  }
  for (int r = problem.last(); r > 0; r--) {
    steps.fit_backward(r);
    steps.grad_weights(r);
    steps.couple_backward(r);
  }
  steps.fit_backward(0);
}

// `iterate` does the work of run_iterations for the current part.
template <class Steps, class Iterate>
void run_em(const EmProblem& problem, Index part, Steps& steps, Iterate iterate) {
  for (Index first = 0; first < problem.batch; first += part) {
    steps.begin_part(first, smaller(problem.batch, first + part));
    iterate();
    if (problem.grad_u || problem.grad_weight || problem.grad_a) {
      steps.gradients();
    }
  }
}

}  // namespace hcaps
