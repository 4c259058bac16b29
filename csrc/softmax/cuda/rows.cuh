// The softmax and its backward, over a row that a team of threads shares. A softmax with nothing in it gives
// zeros, and a `leaky` one has one more logit, of zero.
#pragma once

#include "platform/cuda/lines.cuh"

namespace hcaps::cuda {

HCAPS_DEVICE float exponential(float x) { return fast_exp2(x * 1.44269504f); }
HCAPS_DEVICE double exponential(double x) { return exp(x); }
HCAPS_DEVICE float reciprocal(float x) { return fast_reciprocal(x); }
HCAPS_DEVICE double reciprocal(double x) { return 1 / x; }

// These two keep a row with nothing in it at zero.
template <class T>
HCAPS_DEVICE T finite_shift(T top) {
  return top == minus_infinity<T>() ? 0 : top;
}
template <class T>
HCAPS_DEVICE T reciprocal_or_zero(T sum) {
  return sum == 0 ? 0 : reciprocal(sum);
}

// From each thread's largest logit, what to take from the logits.
template <class T, class Team>
HCAPS_DEVICE T softmax_shift(const Team& team, T top, bool leaky) {
  return finite_shift(Larger{}(team.reduce(top, Larger{}), leaky ? 0 : minus_infinity<T>()));
}

// From each thread's sum of exponentials, their factor.
template <class T, class Team>
HCAPS_DEVICE T softmax_scale(const Team& team, T sum, T shift, bool leaky) {
  return reciprocal_or_zero(team.reduce(sum, Add{}) + (leaky ? exponential(-shift) : 0));
}

// For a row that the team holds in registers, filled up with minus infinity.
template <class T, int Held, class Team>
HCAPS_DEVICE void softmax_in_place(const Team& team, T (&values)[Held], bool leaky) {
  T top = values[0];
  unrolled<Held - 1>([&](int k) { top = Larger{}(top, values[k + 1]); });
  const T shift = softmax_shift(team, top, leaky);
  unrolled<Held>([&](int k) { values[k] = exponential(values[k] - shift); });
  T sum = values[0];
  unrolled<Held - 1>([&](int k) { sum += values[k + 1]; });
  const T scale = softmax_scale(team, sum, shift, leaky);
  unrolled<Held>([&](int k) { values[k] *= scale; });
}

// grad_l = p (grad_p - sum(p grad_p)), for a row that is filled up with zeros.
template <class T, int Held, class Team>
HCAPS_DEVICE void softmax_backward_in_place(const Team& team, T (&grad)[Held], const T (&p)[Held]) {
  T sum = 0;
  unrolled<Held>([&](int k) { sum += p[k] * grad[k]; });
  sum = team.reduce(sum, Add{});
  unrolled<Held>([&](int k) { grad[k] = p[k] * (grad[k] - sum); });
}

// A row in memory, whose result may take the place of its input. It is read once if a thread has no more than
// `Held` of its numbers, and otherwise once for each pass.
template <class T, int Held, class Team>
struct SoftmaxRow {
  static constexpr int kBatch = 4;

  Team team;
  Share share;
  Index length;  // the same for all teams, whether they have work or not

  HCAPS_DEVICE void forward(const Tensor& logits, const Tensor& result, bool leaky) const {
    if (length <= Held * team.size) {
      HCAPS_TALLY;
      T values[Held];
      share.read(values, logits, 0, minus_infinity<T>());
      softmax_in_place(team, values, leaky);
      return share.write(result, 0, values);
    }
    T values[kBatch], top = minus_infinity<T>(), sum = 0;
    const auto pass = [&](auto body) {
      share.in_batches<kBatch>([&](int first) {
        HCAPS_TALLY;
        share.read(values, logits, first, minus_infinity<T>());
        body(first);
      });
    };
    pass([&](int) { unrolled<kBatch>([&](int k) { top = Larger{}(top, values[k]); }); });
    const T shift = softmax_shift(team, top, leaky);
    pass([&](int) { unrolled<kBatch>([&](int k) { sum += exponential(values[k] - shift); }); });
    const T scale = softmax_scale(team, sum, shift, leaky);
    pass([&](int first) {
      unrolled<kBatch>([&](int k) { values[k] = exponential(values[k] - shift) * scale; });
      share.write(result, first, values);
    });
  }

  HCAPS_DEVICE void backward(const Tensor& probabilities, const Tensor& gradient,
                             const Tensor& result) const {
    if (length <= Held * team.size) {
      HCAPS_TALLY;
      T p[Held], grad[Held];
      share.read(p, probabilities, 0);
      share.read(grad, gradient, 0);
      softmax_backward_in_place(team, grad, p);
      return share.write(result, 0, grad);
    }
    T p[kBatch], grad[kBatch], sum = 0;
    const auto pass = [&](auto body) {
      share.in_batches<kBatch>([&](int first) {
        HCAPS_TALLY;
        share.read(p, probabilities, first);
        share.read(grad, gradient, first);
        body(first);
      });
    };
    pass([&](int) { unrolled<kBatch>([&](int k) { sum += p[k] * grad[k]; }); });
    sum = team.reduce(sum, Add{});
    pass([&](int first) {
      unrolled<kBatch>([&](int k) { grad[k] = p[k] * (grad[k] - sum); });
      share.write(result, first, grad);
    });
  }
};

}  // namespace hcaps::cuda
