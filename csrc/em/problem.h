// One call of EM routing, forward or backward. Every form is a map of capsules with windows on it: a dense
// layer has one position, and class capsules have one window that covers the map.
#pragma once

#include "common/memory.h"
#include "common/shapes.h"

namespace hcaps {

// One axis of the map.
struct WindowAxis {
  int size, kernel, stride, windows;

  // The windows that hold a position are [first, end).
  HCAPS_INLINE int first(int position) const {
    return position < kernel ? 0 : (position - kernel) / stride + 1;
  }
  HCAPS_INLINE int end(int position) const { return smaller(position / stride + 1, windows); }
  HCAPS_INLINE int most_holders() const { return smaller((kernel - 1) / stride + 1, windows); }
};

// All tensors are float32, or all are float64.
struct EmProblem {
  Index batch = 0;
  WindowAxis down{}, across{};
  int types = 0, outputs = 0;
  int rows = 0;                 // of a matrix pose; 1 for a vector
  int in_dim = 0, out_dim = 0;  // of one row
  int iterations = 0;

  bool shares_positions = false;  // the weight has a matrix for each type, not for each input of a window
  bool transposed = false;  // the weight, whose matrices are then square, and its gradient are [.., D, E]
  bool windows_compete = false;  // an input's softmax covers all the windows that hold it
  bool anneals = false;          // the inverse temperature rises with the iterations
  double inverse_temperature = 0, cost_scale = 0;
  double epsilon = 0, variance_floor = 0, activation_floor = 0;
  double first_coupling = 0;  // where windows do not compete

  Tensor u;               // [B, H, W, T, rows, D]
  Tensor a;               // [B, H, W, T]
  Tensor weight;          // [window inputs or T, J, E, D]
  Tensor offsets;         // [window positions, rows * E], added to the votes; or none
  Tensor beta_u, beta_a;  // [J]

  Tensor state;  // what the forward pass leaves for the backward pass; none for inference
  std::size_t state_bytes = 0;

  Tensor v;    // [B, H', W', J, rows * E]
  Tensor act;  // [B, H', W', J]

  // A problem with grad_v is a backward pass. Of the results, the first three may be none.
  Tensor grad_v, grad_act;
  Tensor grad_u, grad_a, grad_weight;
  Tensor grad_betas;  // [2, B, H', W', J]: of beta_u, then of beta_a. The caller sums over the windows.

  HCAPS_INLINE bool is_backward() const { return bool(grad_v); }
  HCAPS_INLINE int last() const { return iterations - 1; }
  HCAPS_INLINE int components() const { return rows * out_dim; }
  HCAPS_INLINE int pose_size() const { return rows * in_dim; }
  HCAPS_INLINE int positions() const { return down.kernel * across.kernel; }
  HCAPS_INLINE Index window_inputs() const { return Index{positions()} * types; }
  HCAPS_INLINE Index weight_inputs() const { return shares_positions ? types : window_inputs(); }
  HCAPS_INLINE Index sample_windows() const { return Index{down.windows} * across.windows; }
  HCAPS_INLINE Index sample_inputs() const { return Index{down.size} * across.size * types; }

  // Windows and capsules are numbered through the batch. This is the capsule at which a window begins.
  HCAPS_INLINE Index corner(Index window) const {
    const Index line = window / across.windows, sample = line / down.windows;
    const Index y = (line - sample * down.windows) * down.stride,
                x = (window - line * across.windows) * across.stride;
    return ((sample * down.size + y) * across.size + x) * types;
  }
  // From a window's corner to the first capsule at one of its positions.
  HCAPS_INLINE Index from_corner(int position) const {
    return (Index{position / across.kernel} * across.size + position % across.kernel) * types;
  }

  // The first iteration's coupling of a capsule that lies in so many windows.
  template <class T>
  HCAPS_INLINE T coupling_among(int windows) const {
    return windows_compete ? 1 / (T(windows) * outputs + T(epsilon)) : T(first_coupling);
  }
  HCAPS_INLINE double inverse_temperature_at(int iteration) const {
    double rest = anneals;
    for (int r = 0; r <= iteration && rest > 1e-18; r++) {
      rest *= 0.95;
    }
    return inverse_temperature * (1 - rest);
  }
};

// The windows that hold one capsule of the map.
struct Holders {
  const EmProblem& problem;
  Index first_window;  // of the capsule's sample
  int y, x, type;

  HCAPS_INLINE Holders(const EmProblem& problem, Index capsule) : problem(problem) {
    const Index sample = capsule / problem.sample_inputs(),
                inside = capsule - sample * problem.sample_inputs();
    const int position = inside / problem.types;
    first_window = sample * problem.sample_windows();
    y = position / problem.across.size;
    x = position % problem.across.size;
    type = inside - Index{position} * problem.types;
  }

  HCAPS_INLINE int count() const {
    return larger(0, problem.down.end(y) - problem.down.first(y)) *
           larger(0, problem.across.end(x) - problem.across.first(x));
  }

  // Calls visit(window, the capsule's position in it).
  template <class Visit>
  HCAPS_INLINE void each(Visit visit) const {
    const WindowAxis &down = problem.down, &across = problem.across;
    const int left = across.first(x), right = across.end(x), width = across.windows;
    for (int row = down.first(y), end = down.end(y); row < end; row++) {
      for (int column = left; column < right; column++) {
        visit(first_window + Index{row} * width + column,
              (y - row * down.stride) * across.kernel + x - column * across.stride);
      }
    }
  }

  // Calls it for one of the windows that a capsule can have, if this one has that.
  template <class Visit>
  HCAPS_INLINE void only(int number, Visit visit) const {
    const WindowAxis &down = problem.down, &across = problem.across;
    const int row = down.first(y) + number / across.most_holders(),
              column = across.first(x) + number % across.most_holders();
    if (row < down.end(y) && column < across.end(x)) {
      visit(first_window + Index{row} * across.windows + column,
            (y - row * down.stride) * across.kernel + x - column * across.stride);
    }
  }
};

}  // namespace hcaps
