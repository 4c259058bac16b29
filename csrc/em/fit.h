// From an output's sums to its Gaussian and its activation, and back. docs/architecture.md derives these.
#pragma once

#include <cmath>

#include "em/history.h"

namespace hcaps {

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;

// How a fit reaches its outputs. This has one, and a CPU has a vector of neighbours (cpu/sweeps.h).
template <class T>
struct OneOutput {
  using Value = T;
  using Bits = BitsOf<T>;

  HCAPS_INLINE T read(const T* source) const { return *source; }
  HCAPS_INLINE void write(T* target, T value) const { *target = value; }
  // Between the outputs' capsules and a record's rows.
  HCAPS_INLINE void read_capsules(T* rows, int pitch, const T* capsules, int size) const {
    for (int e = 0; e < size; e++) {
      rows[e * pitch] = capsules[e];
    }
  }
  HCAPS_INLINE void write_capsules(T* capsules, int size, const T* rows, int pitch) const {
    for (int e = 0; e < size; e++) {
      capsules[e] = rows[e * pitch];
    }
  }
  HCAPS_INLINE static T exp_of_nonpositive(T x) { return std::exp(x); }
  HCAPS_INLINE static T log_near_one(T x) { return std::log(x); }
  HCAPS_INLINE static T as_value(Bits integer) { return integer; }
};

// The weighted sums of x and x^2, where x = vote - origin. They are taken from the origin as it was rounded:
// where one vote dominates, the variance is tiny, and the gradients magnify any other difference by 1 /
// variance.
template <class Value>
struct Moments {
  Value origin, first, second;

  HCAPS_INLINE Moments about(Value other, Value count) const {
    const Value step = origin - other, moved = first + count * step;
    return {other, moved, second + step * (first + moved)};
  }
};

template <class T, class Outputs = OneOutput<T>>
struct OutputFit {
  using Value = typename Outputs::Value;
  using Bits = typename Outputs::Bits;

  const EmProblem& problem;
  const EmHistory<T>& history;
  int r;
  Index window;
  int first, record = 0;  // the first output's place in its record, and that record's in the window
  Outputs outputs{};

  // On entry the Gaussian has the count, and its centre, residual and curvature hold the votes' Moments about
  // a point near their mean.
  HCAPS_INLINE void forward() const {
    const Gaussian<T> fit = history.gaussian(r, window, record);
    const T epsilon = problem.epsilon, floor = problem.variance_floor;
    const Value count = row(fit.count), share = 1 / (count + epsilon);
    LongProduct variances;
    for (int e = 0; e < problem.components(); e++) {
      const Moments<Value> given{row(fit.centre, e), row(fit.residual, e), row(fit.logit.curvature, e)};
      const Value centre = count > epsilon ? given.origin + (given.first - epsilon * given.origin) * share
                                           : (count * given.origin + given.first) * share;
      const Moments<Value> moments = given.about(centre, count);
      const Value variance = (moments.second < T(0) ? Value{} : moments.second) * share + floor;
      row(fit.centre, e) = centre;
      row(fit.residual, e) = moments.first;
      row(fit.logit.curvature, e) = T(-0.5) / variance;
      variances.multiply(variance);
    }

    row(fit.log_deviation) = variances.logarithm() / 2;
    const Value evidence = T(problem.inverse_temperature_at(r)) * saving(fit), act = Sigmoid(evidence).value;
    const T least = problem.activation_floor;
    const Value log_prior = logarithm(act + least);
    // With no floor, the logarithm of a sigmoid that has underflowed is its argument.
    const Value log_act = least ? log_prior : evidence > T(-40) ? log_prior : evidence;
    row(fit.logit.constant) = log_act - row(fit.log_deviation);
    if (r == problem.last()) {
      outputs.write(tensor(problem.act) + output(), act);
      outputs.write_capsules(tensor(problem.v) + output() * problem.components(), problem.components(),
                             fit.centre + first, history.pitch());
    }
  }

  HCAPS_INLINE void backward() const {
    const Gaussian<T> fit = history.gaussian(r, window, record);
    const Quadratic<T> gradient = history.gradient(r, window, record);
    const bool is_last = r == problem.last();
    const T temperature = problem.inverse_temperature_at(r), least = problem.activation_floor;
    const Sigmoid act(temperature * saving(fit));
    const Value grad_logit = is_last ? Value{} : row(gradient.constant);
    const Value grad_log_act = is_last ? outputs.read(tensor(problem.grad_act) + output()) * act.value
                               : least ? grad_logit * (act.value / (act.value + least))
                                       : grad_logit;
    const Value grad_beta_a = temperature * grad_log_act * act.rest;
    const Value grad_cost = -T(problem.cost_scale) * grad_beta_a;
    const auto add_to_beta = [&](int which, Value part) {
      T* sum = tensor(problem.grad_betas) +
               which * problem.batch * problem.sample_windows() * problem.outputs + output();
      outputs.write(sum, is_last ? part : outputs.read(sum) + part);
    };
    add_to_beta(0, grad_cost * row(fit.count) * T(problem.components()));
    add_to_beta(1, grad_beta_a);
    const Value grad_log_deviation = grad_cost * row(fit.count) - grad_logit;
    Value constant = grad_cost * cost(fit);
    if (is_last) {
      outputs.read_capsules(gradient.slope + first, history.pitch(),
                            tensor(problem.grad_v) + output() * problem.components(), problem.components());
    }

    const T floor = problem.variance_floor;
    const Value share = 1 / (row(fit.count) + T(problem.epsilon));
    for (int e = 0; e < problem.components(); e++) {
      const Value precision = -2 * row(fit.logit.curvature, e);
      const Value grad_centre = is_last ? row(gradient.slope, e) : row(gradient.slope, e) * precision;
      const Value grad_log_variance =
          (is_last ? grad_log_deviation : grad_log_deviation + row(gradient.curvature, e) * precision) / 2;
      const Value curvature = grad_log_variance * precision * share;
      row(gradient.curvature, e) = curvature;
      row(gradient.slope, e) = (grad_centre - 2 * curvature * row(fit.residual, e)) * share;
      constant -= grad_log_variance * share * (1 - floor * precision);
    }
    row(gradient.constant) = constant;
  }

 private:
  // A product of positive numbers that cannot overflow. One logarithm of it is quicker, and more accurate,
  // than a sum of many.
  struct LongProduct {
    Value mantissa = Value{} + 1;
    Bits exponent{};

    HCAPS_INLINE void multiply(Value factor) {
      constexpr int kDigits = sizeof(T) == 4 ? 23 : 52;
      const auto one = bit_cast<BitsOf<T>>(T(1));
      const auto bits = bit_cast<Bits>(mantissa * factor);
      exponent += (bits >> kDigits) - (one >> kDigits);
      // The difference is zero, unless it passes on a NaN.
      mantissa = bit_cast<Value>((bits & ((BitsOf<T>{1} << kDigits) - 1)) | one) + (factor - factor);
    }
    HCAPS_INLINE Value logarithm() const {
      const auto is_high = mantissa > T(1.4142135623730951);
      const Value twos = Outputs::as_value(exponent);
      return Outputs::log_near_one(is_high ? mantissa / 2 : mantissa) +
             (is_high ? twos + 1 : twos) * T(0.6931471805599453);
    }
  };

  HCAPS_INLINE static Value logarithm(Value x) {
    if constexpr (std::is_same_v<Value, T>) {
      return std::log(x);
    } else {
      LongProduct product;
      product.multiply(x);
      return product.logarithm();
    }
  }

  struct Sigmoid {
    Value value, rest;  // which add up to 1

    HCAPS_INLINE explicit Sigmoid(Value x) {
      const Value odds = Outputs::exp_of_nonpositive(x < T(0) ? x : -x), likelier = 1 / (1 + odds),
                  rarer = odds * likelier;
      value = x < T(0) ? rarer : likelier;
      rest = x < T(0) ? likelier : rarer;
    }
  };

  HCAPS_INLINE static T* tensor(const Tensor& source) { return static_cast<T*>(source.data); }
  HCAPS_INLINE int in_window() const { return record * history.pitch() + first; }
  HCAPS_INLINE Index output() const { return window * problem.outputs + in_window(); }
  HCAPS_INLINE Value& row(T* rows, int e = 0) const {
    return *reinterpret_cast<Value*>(rows + e * history.pitch() + first);
  }

  // Of describing one whole vote.
  HCAPS_INLINE Value cost(const Gaussian<T>& fit) const {
    return outputs.read(tensor(problem.beta_u) + in_window()) * T(problem.components()) +
           row(fit.log_deviation);
  }
  // Of being on.
  HCAPS_INLINE Value saving(const Gaussian<T>& fit) const {
    return outputs.read(tensor(problem.beta_a) + in_window()) -
           T(problem.cost_scale) * row(fit.count) * cost(fit);
  }
};

}  // namespace hcaps
