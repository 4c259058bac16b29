// What EM routing's steps share on a CPU. Outputs lie in the vector lanes, and poses are broadcast.
#pragma once

#include "em/history.h"
#include "platform/cpu/copies.h"
#include "platform/cpu/tasks.h"

namespace hcaps::cpu::HCAPS_ISA {

// With a `Side`, poses are matrices of that size, and their loops unroll. With 0, they have any size.
// `Shifted` votes may have offsets.
template <class Real, int Side, bool Shifted>
struct EmPart {
  using T = Real;
  using V = Vector<T>;
  static constexpr int kSide = Side;
  static constexpr int kMostComponents = Side ? Side * Side : kMaxCapsuleDim;
  // A band has as many rows of a pose as leave three numbers for each component in registers.
  static constexpr int kBandRows = !Side ? 0 : kVectorBytes == 64 ? 2 : 1;
  static constexpr int kMostInBand = Side ? kBandRows * Side : kMaxCapsuleDim;

  // One input of any window, from that window's corner.
  struct Slot {
    Index capsule, place, matrices;
    int position;
  };

  const EmProblem& problem;
  const int threads;
  const int vectors_across;  // the outputs
  EmHistory<T> history;
  V* weights;          // [vector of outputs][input][e][d]
  T* first_couplings;  // for each position of the map
  Slot* slots;
  T* grad_a_by_window = nullptr;  // [window of the part][input], where windows go through their steps alone
  // [window of the part][vector of outputs][input][e], where there is no packed weight (stored_votes.h)
  V* stored_votes = nullptr;
  Range samples;

  EmPart(const EmProblem& problem, int threads)
      : problem(problem), threads(threads), vectors_across(ceil_div(problem.outputs, kLanes<T>)) {}

  HCAPS_INLINE int rows() const { return Side ? Side : problem.rows; }
  HCAPS_INLINE int in_dim() const { return Side ? Side : problem.in_dim; }
  HCAPS_INLINE int out_dim() const { return Side ? Side : problem.out_dim; }
  HCAPS_INLINE int components() const { return rows() * out_dim(); }
  HCAPS_INLINE int band_rows() const { return Side ? kBandRows : rows(); }
  HCAPS_INLINE int pose_size() const { return rows() * in_dim(); }
  HCAPS_INLINE Index matrix_size() const { return Index{out_dim()} * in_dim(); }
  HCAPS_INLINE Index map_positions() const { return Index{problem.down.size} * problem.across.size; }
  HCAPS_INLINE Index matrix_at(Index input, int vector) const {
    return (vector * problem.weight_inputs() + input) * matrix_size();
  }
  Index weight_vectors() const { return problem.weight_inputs() * vectors_across * matrix_size(); }

  HCAPS_INLINE static T* numbers(const Tensor& tensor) { return static_cast<T*>(tensor.data); }

  HCAPS_INLINE int lanes_of(int vector) const {
    return smaller(kLanes<T>, problem.outputs - vector * kLanes<T>);
  }
  HCAPS_INLINE V is_output(int vector, V value, V otherwise) const {
    return lane_numbers<T>() < T(lanes_of(vector)) ? value : otherwise;
  }

  // A window at one vector of outputs. The loops take it by value, so that no store can seem to change it.
  struct View {
    using Part = EmPart;
    static constexpr bool kFormsVotes = true, kKeepsVotes = false;

    const EmPart& part;
    Index window;
    int vector;
    const Slot* slots;
    const T *poses, *activations, *first_couplings, *offsets;
    const V* weights;
    V* stored_votes;
    Index inputs, outputs, first_output;
    int lanes;

    // A plane's rows are not padded.
    HCAPS_INLINE V read(const T* plane, Index input) const {
      return load_first(plane + input * outputs + first_output, lanes);
    }
    HCAPS_INLINE void write(T* plane, Index input, V value) const {
      store_first(plane + input * outputs + first_output, value, lanes);
    }
    HCAPS_INLINE const T* pose(Index input) const { return poses + slots[input].capsule * part.pose_size(); }
    HCAPS_INLINE const V* matrix(Index input) const {
      return weights + slots[input].matrices * part.matrix_size();
    }
    HCAPS_INLINE T activation(Index input) const { return activations[slots[input].capsule]; }
    HCAPS_INLINE T first_coupling(Index input) const { return first_couplings[slots[input].place]; }

    // The weights a c of an input's votes. The first iteration has no plane of couplings.
    HCAPS_INLINE V vote_weights(const T* couplings, Index input) const {
      const T a = activation(input);
      return couplings                      ? a * read(couplings, input)
             : lane_numbers<T>() < T(lanes) ? splat(a * first_coupling(input))
                                            : V{};
    }

    // Calls visit(n, component n of the votes, counted from the first of these rows). 0 `Rows` are all.
    template <int Rows, class Visit>
    HCAPS_INLINE void each_vote(Index input, int first_row, Visit visit) const {
      const int in_dim = part.in_dim(), out_dim = part.out_dim();
      const T* u = as_base(pose(input) + first_row * in_dim);
      const T* shifts = offsets + slots[input].position * part.offset_pitch() + first_row * out_dim;
      const V* w = as_base(matrix(input));
      const auto shift = [&](int n) HCAPS_LAMBDA { return Shifted ? splat(shifts[n]) : V{}; };
      if constexpr (Side) {
        // Up to eight votes at once: enough to keep the multiply-adds busy, and few enough for registers.
        constexpr int kAtOnce = smaller(Rows, 2);
        each<Rows / kAtOnce>(0, [&](int block) HCAPS_LAMBDA {
          const int first = block * kAtOnce * Side;
          V votes[kAtOnce * Side];
          each<kAtOnce * Side>(0, [&](int n) HCAPS_LAMBDA { votes[n] = shift(first + n); });
          w = as_base(w);
          each<Side>(0, [&](int d) HCAPS_LAMBDA {
            each<kAtOnce * Side>(0, [&](int n) HCAPS_LAMBDA {
              votes[n] += u[first + n / Side * Side + d] * w[n % Side * Side + d];
            });
          });
          each<kAtOnce * Side>(0, [&](int n) HCAPS_LAMBDA { visit(first + n, votes[n]); });
        });
      } else if (stored_votes) {
        for (int e = 0; e < out_dim; e++) {
          visit(e, shift(e) + stored_votes[input * out_dim + e]);
        }
      } else {
        for (int e = 0; e < out_dim; e++) {
          for (int row = 0; row < (Rows ? Rows : part.rows()); row++) {
            V vote = shift(row * out_dim + e);
            for (int d = 0; d < in_dim; d++) {
              vote += u[row * in_dim + d] * w[e * in_dim + d];
            }
            visit(row * out_dim + e, vote);
          }
        }
      }
    }
  };

  HCAPS_INLINE View view(Index window, int vector = 0) const {
    const Index corner = problem.corner(window);
    return {*this,
            window,
            vector,
            slots,
            numbers(problem.u) + corner * pose_size(),
            numbers(problem.a) + corner,
            first_couplings + corner / problem.types % map_positions(),
            problem.offsets ? numbers(problem.offsets) : kNoOffsets,
            weights + matrix_at(0, vector),
            stored_votes ? stored_votes_of(window, vector) : nullptr,
            problem.window_inputs(),
            problem.outputs,
            vector * kLanes<T>,
            lanes_of(vector)};
  }
  HCAPS_INLINE V* stored_votes_of(Index window, int vector) const {
    return stored_votes +
           (history.in_part(0, window) * vectors_across + vector) * problem.window_inputs() * components();
  }
  // The part of grad_a that comes from the iterations after the first.
  HCAPS_INLINE T* later_grad_a(Index window) const {
    return grad_a_by_window ? grad_a_by_window + history.in_part(0, window) * problem.window_inputs()
                            : nullptr;
  }
  HCAPS_INLINE Index offset_pitch() const { return problem.offsets ? components() : 0; }
  HCAPS_INLINE const T* couplings(int r, Index window) const {
    return r ? history.couplings(r, window) : nullptr;
  }

  // Between a packed matrix and the order of the caller's.
  void reorder(V* matrix) const {
    for (int e = 0; problem.transposed && e < out_dim(); e++) {
      for (int d = 0; d < e; d++) {
        const V upper = matrix[d * in_dim() + e];
        matrix[d * in_dim() + e] = matrix[e * in_dim() + d];
        matrix[e * in_dim() + d] = upper;
      }
    }
  }

  // A loop that is unrolled if its length is known.
  template <int Known, class Body>
  HCAPS_INLINE static void each(int count, Body body) {
    if constexpr (Known > 0) {
      HCAPS_UNROLL
      for (int n = 0; n < Known; n++) {
        body(n);
      }
    } else {
      for (int n = 0; n < count; n++) {
        body(n);
      }
    }
  }
  template <class Body>
  HCAPS_INLINE void each_side(int count, Body body) const {
    each<Side>(count, body);
  }
  template <class Body>
  HCAPS_INLINE void each_component(Body body) const {
    each<Side * Side>(components(), body);
  }

  template <class Body>
  HCAPS_INLINE void each_in_band(Body body) const {
    each<kBandRows * Side>(components(), body);
  }

  // Poses of any size get more chains: a logit's absolute error becomes its coupling's relative error, and
  // grows with the length of a chain.
  template <int UnrolledChains>
  struct ComponentSum {
    static constexpr int kChains = Side ? UnrolledChains : 8;
    V chains[kChains] = {};

    HCAPS_INLINE V& chain(int e, int if_unrolled) { return chains[Side ? if_unrolled : e % kChains]; }
    template <int First = 0, int Count = kChains>
    HCAPS_INLINE V total() const {
      if constexpr (Count == 1) {
        return chains[First];
      } else {
        return total<First, Count / 2>() + total<First + Count / 2, Count / 2>();
      }
    }
  };

  // Where the work is small, each thread takes one piece, and so finds its windows in its cache in the next
  // step.
  Pieces cut(Index items, Index pair_vectors_each) const {
    return {items, smaller(ceil_div(items, threads), ceil_div(1 << 14, pair_vectors_each))};
  }

  // Calls body(view) for the part's windows, on all threads.
  template <class Body>
  void each_window(const char* kernel, const Body& body) const {
    const Index first = samples.begin * problem.sample_windows();
    const Pieces pieces =
        cut(samples.size() * problem.sample_windows() * vectors_across, problem.window_inputs());
    parallel_for(kernel, threads, pieces.count(), [&](Index task, int) {
      for (Index n = pieces[task].begin; n < pieces[task].end; n++) {
        body(view(first + n / vectors_across, n % vectors_across));
      }
    });
  }

 private:
  static constexpr T kNoOffsets[kMaxCapsuleDim] = {};
};

}  // namespace hcaps::cpu::HCAPS_ISA
