// The coupling softmax and its backward, in place, over `count` vectors that lie `stride` vectors apart.
#pragma once

#include "platform/cpu/simd.h"

namespace hcaps::cpu::HCAPS_ISA {

struct SoftmaxAxis {
  Index count, stride;
  bool spans_lanes;  // else each lane has a softmax of its own
};

// The sum of term(n) along the axis. Short chains, added together, keep a long sum accurate.
template <class T, class Term>
HCAPS_INLINE Vector<T> sum_along(SoftmaxAxis axis, const Term& term) {
  constexpr Index kChain = 32;
  Vector<T> total{};
  for (Index start = 0; start < axis.count; start += kChain) {
    Vector<T> sum{};
    for (Index n = start; n < smaller(axis.count, start + kChain); n++) {
      sum += term(n * axis.stride);
    }
    total += sum;
  }
  return axis.spans_lanes ? spread_sum<T>(total) : total;
}

// An excluded pair stays so, whatever its agreement.
template <class T>
HCAPS_INLINE Vector<T> with_prior(Vector<T> agreement, Vector<T> prior) {
  return prior == minus_infinity<T>() ? prior : agreement + prior;
}

// A softmax with nothing in it gives zeros. `prior` may be null.
template <class T>
void softmax(T* logits, const T* prior, SoftmaxAxis axis, bool leaky) {
  using V = Vector<T>;
  const V zero{}, excluded = splat(minus_infinity<T>());
  const Index end = axis.count * axis.stride;
  V* values = vectors(logits);

  V top = leaky ? zero : excluded;
  for (Index n = 0; n < end; n += axis.stride) {
    if (prior) {
      values[n] = with_prior<T>(values[n], vectors(prior)[n]);
    }
    top = values[n] > top ? values[n] : top;
  }
  if (axis.spans_lanes) {
    top = splat(max_lanes<T>(top));
  }
  top = top == excluded ? zero : top;

  V sum =
      sum_along<T>(axis, [&](Index n) HCAPS_LAMBDA { return values[n] = exp_nonpositive(values[n] - top); });
  if (leaky) {
    sum += exp_nonpositive(-top);
  }

  const V scale = sum == zero ? zero : 1 / sum;
  for (Index n = 0; n < end; n += axis.stride) {
    values[n] *= scale;
  }
}

// grad_l = c grad_c - p sum(c grad_c), where c is the softmax p after any late mask.
template <class T>
void softmax_backward(T* gradient, const T* couplings, const T* probabilities, SoftmaxAxis axis) {
  const Index end = axis.count * axis.stride;
  Vector<T>* values = vectors(gradient);
  const Vector<T> sum =
      sum_along<T>(axis, [&](Index n) HCAPS_LAMBDA { return values[n] *= vectors(couplings)[n]; });
  for (Index n = 0; n < end; n += axis.stride) {
    values[n] -= vectors(probabilities)[n] * sum;
  }
}

}  // namespace hcaps::cpu::HCAPS_ISA
