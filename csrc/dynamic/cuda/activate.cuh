// The activation steps for one output capsule. Capsules are [sample][j][e], with e padded by zeros to
// `pitch`, and each lane of a team holds four adjacent e.
#pragma once

#include "dynamic/history.h"
#include "platform/cuda/teams.cuh"

namespace hcaps::cuda {

HCAPS_INLINE int capsule_team_size(int pitch) { return power_of_two_above(pitch / 4); }

template <class T>
struct CapsuleSteps {
  using Quad = Packet<T, 4>;

  const Problem& problem;
  const History<T>& history;
  LaneTeam team;
  Index capsule;  // sample * J + j
  int pitch;
  bool active;  // else this lane only takes part in the shuffles, with zeros

  HCAPS_DEVICE Index offset() const { return capsule * pitch + 4 * team.rank; }

  // `pending` is the transform's result.
  HCAPS_DEVICE void activate(int r, Quad pending) const {
    HCAPS_TALLY;
    Quad sums = pending;
    if (problem.bias && active) {
      HCAPS_TALLY;
      sums = sums + read(problem.bias, capsule % problem.outputs);
    }
    const T scale = problem.activation_at(r).scale(dot(sums, sums));
    if (!active) {
      return;
    }
    store_packet(history.sums(r) + offset(), sums);

    const bool present = is_present();
    Quad v;
    HCAPS_UNROLL
    for (int n = 0; n < 4; n++) {
      v[n] = present ? scale * sums[n] : 0;
    }
    if (r == problem.last()) {
      return write(problem.v, v);
    }
    if (r > 0 && problem.accumulate) {
      v = v + load_packet<4>(history.total(r) + offset());
    }
    store_packet(history.total(r + 1) + offset(), v);
  }

  HCAPS_DEVICE void activate_backward(int r, Quad pending) const {
    HCAPS_TALLY;
    Quad sums{}, grad_v = pending;
    if (active) {
      sums = load_packet<4>(history.sums(r) + offset());
      if (r == problem.last()) {
        grad_v = read(problem.grad_v, capsule);
      } else {
        if (r + 1 < problem.last() && problem.accumulate) {
          grad_v = grad_v + load_packet<4>(history.grad_total() + offset());
        }
        store_packet(history.grad_total() + offset(), grad_v);
      }
    }
    const Activation activation = problem.activation_at(r);
    const T q = dot(sums, sums), scale = activation.scale(q),
            radial = activation.radial(q, dot(sums, grad_v));
    if (!active) {
      return;
    }

    const bool present = is_present();
    Quad grad_sums;
    HCAPS_UNROLL
    for (int n = 0; n < 4; n++) {
      grad_sums[n] = present ? scale * grad_v[n] + radial * sums[n] : 0;
    }
    store_packet(history.grad_sums(r) + offset(), grad_sums);

    if (!problem.grad_bias || r > 0) {
      return;
    }
    HCAPS_TALLY;
    const Index stride = history.grad_sums(1) - history.grad_sums(0);
    write(problem.grad_bias,
          grad_sums + sum_parts<4>(history.grad_sums(1) + offset(), stride, problem.last()));
  }

 private:
  HCAPS_DEVICE bool is_present() const { return problem.has_output(0, capsule); }

  HCAPS_DEVICE T dot(const Quad& left, const Quad& right) const {
    T sum = 0;
    HCAPS_UNROLL
    for (int n = 0; n < 4; n++) {
      sum += left[n] * right[n];
    }
    return team.reduce(sum, Add{});
  }

  HCAPS_DEVICE Quad read(const Tensor& source, Index row) const {
    return 4 * team.rank < problem.out_dim ? Rows<T>{source, problem.out_dim}.read(row, 4 * team.rank)
                                           : Quad{};
  }

  HCAPS_DEVICE void write(const Tensor& target, const Quad& values) const {
    if (4 * team.rank < problem.out_dim) {
      Rows<T>{target, problem.out_dim}.write(capsule, 4 * team.rank, values);
    }
  }
};

}  // namespace hcaps::cuda
