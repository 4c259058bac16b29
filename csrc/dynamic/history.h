// What each iteration leaves behind. A "plane" has a number for every (sample, input, output), and a set of
// "capsules" one for every (sample, output, e); the order inside them is the backend's choice.
#pragma once

#include <stdexcept>

#include "dynamic/problem.h"

namespace hcaps {

// No device pads the axes of its state further than to multiples of these, or leaves more numbers between
// buffers than `gaps`. The caller sizes the state by them.
struct StatePadding {
  static constexpr Index batch = 32, inputs = 16, in_dim = 8, out_dim = 16, gaps = 256;
};

// Runs `carve(kept, scratch)` twice: to measure, then on real memory. `kept` outlives a forward pass that
// has a state, and is laid out alike in both passes.
template <class Carve>
inline void lay_out(const Problem& problem, const Allocator& allocate, Carve carve) {
  Arena state, workspace;
  carve(problem.state ? state : workspace, workspace);
  if (state.used() > problem.state_bytes) {
    throw std::invalid_argument("the routing's state is too small");
  }
  state = Arena(reinterpret_cast<std::uintptr_t>(problem.state.data));
  workspace = Arena(allocate(workspace.used()));
  carve(problem.state ? state : workspace, workspace);
}

// One summand of the votes' gradient: plane[b, i, j] * capsules[b, j, e]. A uniform coupling has no plane.
template <class T>
struct Term {
  const T* plane;
  const T* capsules;
};

template <class T>
class History {
 public:
  // `needs_plane` is false where couplings can stay on chip, unless the problem wants them kept.
  HCAPS_INLINE void carve(const Problem& problem, Index plane_size, Index capsules_size, bool needs_plane,
                          Arena& kept, Arena& scratch) {
    const bool every = problem.keeps_every_iteration;
    const int rounds = problem.iterations;
    plane_step_ = every ? plane_size : 0;
    capsules_step_ = every ? capsules_size : 0;
    first_plane_ = problem.is_uniform(0);
    first_grad_plane_ = !problem.grad_logits;
    first_term_ = problem.detach ? 2 * problem.last() : 0;
    term_count_ = problem.detach ? 1 : 2 * rounds - 1;

    const bool one_plane = needs_plane || problem.keeps_plane(problem.last());
    const Index planes = smaller(rounds - first_plane_, every ? rounds : one_plane);
    probabilities_ = kept.take<T>(planes * plane_size);
    couplings_ = problem.masks_late() ? kept.take<T>(planes * plane_size) : probabilities_;
    sums_ = kept.take<T>((every ? rounds : 1) * capsules_size);
    totals_ = every ? kept.take<T>((rounds - 1) * capsules_size)
                    : scratch.take<T>(problem.is_backward() ? 0 : capsules_size);
    if (!problem.is_backward()) {
      return;
    }

    const bool sweeps = problem.sweeps_backward();
    grad_logits_ = scratch.take<T>(sweeps ? (rounds - first_grad_plane_) * plane_size : 0);
    grad_sums_ = scratch.take<T>((every ? rounds : 1) * capsules_size);
    grad_total_ = scratch.take<T>(sweeps ? capsules_size : 0);
  }

  // The softmax of iteration r, and the same after a late mask.
  HCAPS_INLINE T* probabilities(int r) const { return probabilities_ + (r - first_plane_) * plane_step_; }
  HCAPS_INLINE T* couplings(int r) const { return couplings_ + (r - first_plane_) * plane_step_; }
  // s of iteration r.
  HCAPS_INLINE T* sums(int r) const { return sums_ + r * capsules_step_; }
  // v_0 + ... + v_(r-1), or without `accumulate` the last of them. The logits of iteration r > 0 are the
  // votes' agreement with it.
  HCAPS_INLINE T* total(int r) const { return totals_ + (r - 1) * capsules_step_; }

  HCAPS_INLINE T* grad_logits(int r) const { return grad_logits_ + (r - first_grad_plane_) * plane_step_; }
  HCAPS_INLINE T* grad_sums(int r) const { return grad_sums_ + r * capsules_step_; }
  HCAPS_INLINE T* grad_total() const { return grad_total_; }

  HCAPS_INLINE int term_count() const { return term_count_; }
  HCAPS_INLINE Term<T> term(int index) const {
    const int position = first_term_ + index, r = (position + 1) / 2;
    if (position % 2) {
      return {grad_logits(r), total(r)};
    }
    return {r < first_plane_ ? nullptr : couplings(r), grad_sums(r)};
  }

 private:
  T *probabilities_, *couplings_, *sums_, *totals_, *grad_logits_, *grad_sums_, *grad_total_;
  Index plane_step_, capsules_step_;
  int first_plane_, first_grad_plane_, first_term_, term_count_;
};

}  // namespace hcaps
