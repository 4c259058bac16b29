// The sweeps over a window's inputs. A thread keeps one output of one window in registers, and takes every
// `splits`-th input.
#pragma once

#include "em/cuda/votes.cuh"
#include "em/fit.h"

namespace hcaps::cuda {

constexpr int kMostEmWarps = 16;

// A plane of the logits, or in the backward pass of the weights' gradients. Splits are blocks.
template <class T, bool Usual>
struct EmQuadraticKernel : Bounds<kEmThreads, 4> {
  HCAPS_DEVICE static void run(const EmArguments<T>& arguments) {
    using Votes = EmVotes<T, Usual>;
    const EmProblem& problem = arguments.problem;
    const Index output = Index{blockIdx.x / arguments.splits} * kEmThreads + threadIdx.x;
    if (output >= arguments.windows() * problem.outputs) {
      return;
    }
    const Index window = arguments.first_window() + output / problem.outputs;
    const Votes former(arguments, output % problem.outputs);
    const int r = arguments.r;
    const bool backward = problem.is_backward();
    const Gaussian<T> fit = arguments.history.gaussian(backward ? r : r - 1, window);
    const Quadratic<T> quadratic = backward ? arguments.history.gradient(r, window) : fit.logit;
    T* plane = backward ? arguments.history.grad_plane(r, window) : arguments.history.couplings(r, window);
    const T constant = read_memory(quadratic.constant + former.j);

    former.each_slice([&](int first_row, int e_quad) {
      Quad<T> centre[Votes::kRows], slope[Votes::kRows], curvature[Votes::kRows];
      unrolled<Votes::kRows>([&](int n) {
        centre[n] = former.read(fit.centre, first_row + n, e_quad);
        slope[n] = backward ? former.read(quadratic.slope, first_row + n, e_quad) : Quad<T>{};
        curvature[n] = former.read(quadratic.curvature, first_row + n, e_quad);
      });
      former.each_input(window, blockIdx.x % arguments.splits, arguments.splits, [&](const EmInput& input) {
        const auto block = former.block(input, e_quad, 0);
        T sum = 0;
        unrolled<Votes::kRows>([&](int n) {
          const Quad<T> votes = former.votes(input, first_row + n, e_quad, block);
          T row_sum = 0;  // short chains: a logit's absolute error becomes its coupling's relative error
          unrolled<4>([&](int e) {
            const T x = votes[e] - centre[n][e];
            row_sum += (slope[n][e] + curvature[n][e] * x) * x;
          });
          sum += row_sum;
        });
        T* target = plane + former.pair(input);
        write_memory(target, sum + (first_row || e_quad ? read_memory(target) : constant));
      });
    });
  }
};

// The output of a thread whose splits are warps. A thread past the end repeats the last, and writes nothing.
template <class T>
struct TeamOutput {
  WarpTeam team;
  Index window;
  int j;
  bool writes;

  HCAPS_DEVICE explicit TeamOutput(const EmArguments<T>& arguments) : team(arguments.splits) {
    const Index count = arguments.windows() * arguments.problem.outputs;
    const Index own = global_thread() / (kWarp * team.size) * kWarp + threadIdx.x % kWarp,
                output = smaller(own, count - 1);
    window = arguments.first_window() + output / arguments.problem.outputs;
    j = output % arguments.problem.outputs;
    writes = own < count && team.rank == 0;
  }

  HCAPS_DEVICE T sum(T value) const { return team.reduce(value, Add{}); }
};

// A count and the votes' Moments, by West's update: no sum of squares is ever subtracted from another, so
// votes that are large and close together keep their variance. The mean is held as an offset from the
// heaviest vote so far, since it may differ from that vote by less than one rounding.
template <class T, bool Usual>
struct EmFitKernel : Bounds<kMostEmWarps * kWarp> {
  HCAPS_DEVICE static void run(const EmArguments<T>& arguments) {
    using Votes = EmVotes<T, Usual>;
    const TeamOutput<T> output(arguments);
    const Votes former(arguments, output.j);
    const int r = arguments.r;
    const Gaussian<T> fit = arguments.history.gaussian(r, output.window);
    const T* couplings = r ? arguments.history.couplings(r, output.window) : nullptr;

    former.each_slice([&](int first_row, int e_quad) {
      T count = 0, heaviest = 0;
      Quad<T> anchor[Votes::kRows] = {}, offset[Votes::kRows] = {}, squares[Votes::kRows] = {};
      former.each_input(output.window, output.team.rank, output.team.size, [&](const EmInput& input) {
        const auto block = former.block(input, e_quad, 0);
        const T weight = former.vote_weight(r, couplings, input), before = count;
        count += weight;
        const bool leads = weight > heaviest;
        heaviest = leads ? weight : heaviest;
        const T step = count == 0 ? 0 : (leads ? -before : weight) / count,
                scatter = leads ? -step * weight : step * before;
        unrolled<Votes::kRows>([&](int n) {
          const Quad<T> votes = former.votes(input, first_row + n, e_quad, block);
          unrolled<4>([&](int e) {
            const T distance = votes[e] - anchor[n][e] - offset[n][e];
            anchor[n][e] = leads ? votes[e] : anchor[n][e];
            offset[n][e] = (leads ? 0 : offset[n][e]) + step * distance;
            squares[n][e] += scatter * distance * distance;
          });
        });
      });

      const T total = output.sum(count), share = total == 0 ? 0 : count / total;
      unrolled<Votes::kRows>([&](int n) {
        Quad<T> origin, first, second;
        unrolled<4>([&](int e) {
          origin[e] = output.sum(share * (anchor[n][e] + offset[n][e]));
          const T distance = anchor[n][e] - origin[e] + offset[n][e];
          first[e] = output.sum(count * distance);
          second[e] = output.sum(squares[n][e] + count * distance * distance);
        });
        if (output.writes) {
          former.write(fit.centre, first_row + n, e_quad, origin);
          former.write(fit.residual, first_row + n, e_quad, first);
          former.write(fit.logit.curvature, first_row + n, e_quad, second);
          write_memory(fit.count + output.j, total);
        }
      });
    });
    if (output.writes) {
      OutputFit<T>{arguments.problem, arguments.history, r, output.window, output.j}.forward();
    }
  }
};

template <class T, bool Usual>
struct EmFitBackwardKernel : Bounds<kMostEmWarps * kWarp> {
  HCAPS_DEVICE static void run(const EmArguments<T>& arguments) {
    const TeamOutput<T> output(arguments);
    if (arguments.r < arguments.problem.last()) {
      HCAPS_TALLY;
      sum_grad_logits(arguments, output);
    }
    if (output.writes) {
      OutputFit<T>{arguments.problem, arguments.history, arguments.r, output.window, output.j}.backward();
    }
  }

  HCAPS_DEVICE static void sum_grad_logits(const EmArguments<T>& arguments, const TeamOutput<T>& output) {
    using Votes = EmVotes<T, Usual>;
    const Votes former(arguments, output.j);
    const Quadratic<T> sums = arguments.history.gradient(arguments.r, output.window);
    const T* plane = arguments.history.grad_plane(arguments.r + 1, output.window);

    former.each_slice([&](int first_row, int e_quad) {
      T total = 0;
      Quad<T> centre[Votes::kRows], first[Votes::kRows] = {}, second[Votes::kRows] = {};
      unrolled<Votes::kRows>([&](int n) {
        centre[n] =
            former.read(arguments.history.gaussian(arguments.r, output.window).centre, first_row + n, e_quad);
      });
      former.each_input(output.window, output.team.rank, output.team.size, [&](const EmInput& input) {
        const auto block = former.block(input, e_quad, 0);
        const T grad_logit = read_memory(plane + former.pair(input));
        total += grad_logit;
        unrolled<Votes::kRows>([&](int n) {
          const Quad<T> votes = former.votes(input, first_row + n, e_quad, block);
          unrolled<4>([&](int e) {
            const T x = votes[e] - centre[n][e], weighted = grad_logit * x;
            first[n][e] += weighted;
            second[n][e] += weighted * x;
          });
        });
      });

      total = output.sum(total);
      unrolled<Votes::kRows>([&](int n) {
        unrolled<4>([&](int e) {
          first[n][e] = output.sum(first[n][e]);
          second[n][e] = output.sum(second[n][e]);
        });
        if (output.writes) {
          former.write(sums.slope, first_row + n, e_quad, first[n]);
          former.write(sums.curvature, first_row + n, e_quad, second[n]);
          write_memory(sums.constant + output.j, total);
        }
      });
    });
  }
};

}  // namespace hcaps::cuda
