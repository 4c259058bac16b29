// The sweeps over a window's inputs. Each takes the votes of one vector of outputs from its view.
#pragma once

#include "em/cpu/part.h"
#include "em/fit.h"

namespace hcaps::cpu::HCAPS_ISA {

// OneOutput, for a vector of them.
template <class T>
struct OutputLanes {
  using Value = Vector<T>;
  using Bits = Vector<BitsOf<T>>;
  int count;

  HCAPS_INLINE Value read(const T* source) const { return load_first(source, count); }
  HCAPS_INLINE void write(T* target, Value value) const { store_first(target, value, count); }
  void read_capsules(T* rows, int, T* capsules, int size) const {
    read_tile(rows, 1, window(capsules, size));
  }
  void write_capsules(T* capsules, int size, const T* rows, int) const {
    write_tile(window(capsules, size), rows, 1);
  }
  Window window(T* capsules, int size) const { return {{capsules, kDtypeOf<T>}, 0, size, count, size}; }

  HCAPS_INLINE static Value exp_of_nonpositive(Value x) { return exp_nonpositive(x); }
  // For x from 1 / sqrt(2) to sqrt(2), by the series of 2 artanh.
  HCAPS_INLINE static Value log_near_one(Value x) {
    const Value ratio = (x - 1) / (x + 1), square = ratio * ratio;
    Value series{};
    HCAPS_UNROLL
    for (int power = sizeof(T) == 4 ? 9 : 21; power > 0; power -= 2) {
      series = series * square + T(2) / power;
    }
    return series * ratio;
  }
  HCAPS_INLINE static Value as_value(Bits integers) { return __builtin_convertvector(integers, Value); }
};

template <class View, class T = typename View::Part::T>
OutputFit<T, OutputLanes<T>> output_fit(const View& view, int r) {
  return {view.part.problem, view.part.history, r, view.window, 0, view.vector, {view.lanes}};
}

// Sums run in chains of this many inputs, which keeps a long one accurate.
constexpr int kEmChain = 24;

template <bool HasSlope, class View, class Part = typename View::Part, class T = typename Part::T>
HCAPS_NOINLINE void write_quadratic(const View view, const T* centre, Quadratic<T> quadratic, T* plane) {
  using V = typename Part::V;
  const V *centres = vectors(centre), *slopes = vectors(quadratic.slope),
          *curvatures = vectors(quadratic.curvature);
  const V constant = *vectors(quadratic.constant);
  for (Index input = 0; input < view.inputs; input++) {
    typename Part::template ComponentSum<4> sum;
    view.template each_vote<Part::kSide>(input, 0, [&](int e, V vote) HCAPS_LAMBDA {
      const V x = vote - centres[e];
      sum.chain(e, e / 4) += (HasSlope ? slopes[e] + curvatures[e] * x : curvatures[e] * x) * x;
    });
    view.write(plane, input, constant + sum.total());
  }
}

template <class View>
void write_logits(const View& view, int r) {
  const auto fit = view.part.history.gaussian(r - 1, view.window, view.vector);
  write_quadratic<false>(view, fit.centre, fit.logit, view.part.history.couplings(r, view.window));
}

template <class View>
void write_grad_weights(const View& view, int r) {
  const auto& history = view.part.history;
  write_quadratic<true>(view, history.gaussian(r, view.window, view.vector).centre,
                        history.gradient(r, view.window, view.vector), history.grad_plane(r, view.window));
}

// Each chain is walked twice, for the mean of all votes so far and then for the Moments about it. So no large
// sum is subtracted from another, and votes that are large and close together keep their variance.
template <class View, class Part = typename View::Part>
HCAPS_NOINLINE void fit_outputs(const View view, int r) {
  using T = typename Part::T;
  using V = typename Part::V;
  const Part& part = view.part;
  const T* couplings = part.couplings(r, view.window);
  const Gaussian<T> fit = part.history.gaussian(r, view.window, view.vector);
  V total{}, lightest{}, *origins = vectors(fit.centre), *firsts = vectors(fit.residual),
                         *seconds = vectors(fit.logit.curvature);
  part.each_component([&](int e) HCAPS_LAMBDA { origins[e] = firsts[e] = seconds[e] = V{}; });

  for (Index start = 0; start < view.inputs; start += kEmChain) {
    const int length = smaller(kEmChain, view.inputs - start);
    V weights[kEmChain], count{};
    for (int n = 0; n < length; n++) {
      count += weights[n] = view.vote_weights(couplings, start + n);
      lightest = weights[n] < lightest ? weights[n] : lightest;
    }
    const V before = total;
    total += count;
    const V share = 1 / (total + T(1e-30));  // far below any epsilon

    V buffer[View::kKeepsVotes ? 1 : kEmChain * Part::kMostComponents], *chain = buffer;
    if constexpr (View::kKeepsVotes) {
      chain = view.kept_votes(start, 0);
    }
    // Two rows at a time keep the multiply-adds busy, unless forming the votes needs the registers.
    constexpr int kRows = Part::kSide && !View::kFormsVotes ? 2 : Part::kBandRows;
    for (int row = 0; row < part.rows(); row += kRows ? kRows : part.rows()) {
      const int at = row * part.out_dim();
      const auto each = [&](auto body) HCAPS_LAMBDA {
        Part::template each<kRows * Part::kSide>(part.components(), body);
      };
      V sums[kRows ? kRows * Part::kSide : Part::kMostComponents];
      each([&](int e) HCAPS_LAMBDA { sums[e] = before * origins[at + e]; });
      for (int n = 0; n < length; n++) {
        const V weight = weights[n];
        view.template each_vote<kRows>(start + n, row, [&](int e, V vote) HCAPS_LAMBDA {
          sums[e] += weight * vote;
          if constexpr (!View::kKeepsVotes) {
            chain[n * part.components() + at + e] = vote;
          }
        });
      }
      each([&](int e) HCAPS_LAMBDA {
        const auto moved =
            Moments<V>{origins[at + e], firsts[at + e], seconds[at + e]}.about(sums[e] * share, before);
        origins[at + e] = moved.origin;
        firsts[at + e] = moved.first;
        seconds[at + e] = moved.second;
      });
    }

    for (int at = 0; at < part.components(); at += part.band_rows() * part.out_dim()) {
      V mean[Part::kMostInBand], first[Part::kMostInBand], second[Part::kMostInBand];
      part.each_in_band([&](int e) HCAPS_LAMBDA {
        mean[e] = origins[at + e];
        first[e] = second[e] = V{};
      });
      for (int n = 0; n < length; n++) {
        const V weight = weights[n], *votes = chain + n * part.components() + at;
        part.each_in_band([&](int e) HCAPS_LAMBDA {
          const V x = votes[e] - mean[e], weighted = weight * x;
          first[e] += weighted;
          second[e] += weighted * x;
        });
      }
      part.each_in_band([&](int e) HCAPS_LAMBDA {
        firsts[at + e] += first[e];
        seconds[at + e] += second[e];
      });
    }
  }
  *vectors(fit.count) = lightest < T(0) ? splat(T(NAN)) : total;  // a negative activation has no meaning
  output_fit(view, r).forward();
}

template <class View, class Part = typename View::Part>
HCAPS_NOINLINE void fit_outputs_backward(const View view, int r) {
  using T = typename Part::T;
  using V = typename Part::V;
  const Part& part = view.part;
  const Quadratic<T> sums = part.history.gradient(r, view.window, view.vector);
  V total{}, *firsts = vectors(sums.slope), *seconds = vectors(sums.curvature);
  part.each_component([&](int e) HCAPS_LAMBDA { firsts[e] = seconds[e] = V{}; });

  for (Index start = 0; r < part.problem.last() && start < view.inputs; start += kEmChain) {
    const Index end = smaller(start + kEmChain, view.inputs);
    const T* plane = part.history.grad_plane(r + 1, view.window);
    for (int row = 0; row < part.rows(); row += part.band_rows()) {
      const int at = row * part.out_dim();
      const V* centres = vectors(part.history.gaussian(r, view.window, view.vector).centre) + at;
      V sum{}, first[Part::kMostInBand], second[Part::kMostInBand];
      part.each_in_band([&](int e) HCAPS_LAMBDA { first[e] = second[e] = V{}; });
      for (Index input = start; input < end; input++) {
        const V grad_logit = view.read(plane, input), *centre = as_base(centres);
        sum += grad_logit;
        view.template each_vote<Part::kBandRows>(input, row, [&](int e, V vote) HCAPS_LAMBDA {
          const V x = vote - centre[e], weighted = grad_logit * x;
          first[e] += weighted;
          second[e] += weighted * x;
        });
      }
      total += row ? V{} : sum;
      part.each_in_band([&](int e) HCAPS_LAMBDA {
        firsts[at + e] += first[e];
        seconds[at + e] += second[e];
      });
    }
  }
  *vectors(sums.constant) = total;
  output_fit(view, r).backward();
}

}  // namespace hcaps::cpu::HCAPS_ISA
