// The steps of one window that competes with no other, and whose votes fit the cache. It forms them once for
// all iterations.
#pragma once

#include "em/cpu/stored_votes.h"
#include "em/cpu/sweeps.h"
#include "em/cpu/vote_gradients.h"
#include "platform/cpu/lookahead.h"

namespace hcaps::cpu::HCAPS_ISA {

template <class Part>
class EmWindow {
  using T = typename Part::T;
  using V = typename Part::V;
  static constexpr int kBlock = kLanes<T>;  // inputs whose sums over outputs share a vector

 public:
  static bool suits(const Part& part) {
    const EmProblem& problem = part.problem;
    const bool overlap = problem.down.most_holders() * problem.across.most_holders() > 1;
    return !EmStoredVotes<Part>::suits(problem) && problem.iterations > 1 &&
           !(overlap && problem.windows_compete) && vote_vectors(part) * sizeof(V) <= 256 * 1024;
  }
  static Index vote_vectors(const Part& part) {
    return part.vectors_across * part.problem.window_inputs() * part.components();
  }

  EmWindow(const Part& part, Index window, V* votes) : part_(part), window_(window), votes_(votes) {}

  void logits(int r) const {
    each_vector([&](const auto& view) { write_logits(view, r); });
  }
  void fit(int r) const {
    each_vector(r == 0, [&](const auto& view) { fit_outputs(view, r); });
  }
  void fit_backward(int r) const {
    each_vector([&](const auto& view) { fit_outputs_backward(view, r); });
  }
  void grad_weights(int r) const {
    fetch_state(r);
    each_vector(r == part_.problem.last(), [&](const auto& view) { write_grad_weights(view, r); });
  }

  // Adds to the gradients of u and a, and to sums that are laid out like the packed weight.
  void gradients(V* sums) const {
    each_vector([&](const View<false>& view) {
      const auto sums_of = [own = sums + part_.matrix_at(0, view.vector), this](const auto& slot)
                               HCAPS_LAMBDA { return own + slot.matrices * part_.matrix_size(); };
      EmVoteGradients<View<false>>(part_).add(view, 0, 1, sums_of);
    });
  }

  void couple(int r) const {
    const V excluded = splat(minus_infinity<T>());
    T* plane = part_.history.couplings(r, window_);
    each_block([&](Index first, int count) HCAPS_LAMBDA {
      V rows[kBlock];
      const auto logit = [&](const Row& row) HCAPS_LAMBDA { return row.or_else(row.read(plane), excluded); };
      reduce_rows(rows, first, count, logit, [](V a, V b) HCAPS_LAMBDA { return b > a ? b : a; });
      transpose(rows);
      V tops = rows[0];
      for (int n = 1; n < kBlock; n++) {
        tops = rows[n] > tops ? rows[n] : tops;
      }
      const V scales = 1 / sum_rows(first, count, [&](const Row& row) HCAPS_LAMBDA {
                         const V odds = exp_nonpositive(logit(row) - tops[row.n]);
                         row.write(plane, odds);
                         return odds;
                       });
      each_row(first, count,
               [&](const Row& row) HCAPS_LAMBDA { row.write(plane, row.read(plane) * scales[row.n]); });
    });
  }

  void couple_backward(int r) const {
    const auto view = part_.view(window_);
    const T* couplings = part_.history.couplings(r, window_);
    T *gradient = part_.history.grad_plane(r, window_), *grad_a = part_.later_grad_a(window_);
    each_block([&](Index first, int count) HCAPS_LAMBDA {
      const V sums = sum_rows(first, count, [&](const Row& row) HCAPS_LAMBDA {
        return row.read(couplings) * row.read(gradient);
      });
      store_first(grad_a + first, r == part_.problem.last() ? sums : sums + load_first(grad_a + first, count),
                  count);
      each_row(first, count, [&](const Row& row) HCAPS_LAMBDA {
        row.write(gradient,
                  view.activation(first + row.n) * row.read(couplings) * (row.read(gradient) - sums[row.n]));
      });
    });
  }

 private:
  // A pass's first sweep forms the votes, and its arithmetic hides their stores.
  template <bool Forms>
  struct View : Part::View {
    static constexpr bool kFormsVotes = Forms, kKeepsVotes = true;
    V* votes;

    HCAPS_INLINE V* kept_votes(Index input, int first_row) const {
      return as_base(votes + input * this->part.components() + first_row * this->part.out_dim());
    }

    template <int Rows, class Visit>
    HCAPS_INLINE void each_vote(Index input, int first_row, Visit visit) const {
      const Part& part = this->part;
      V* own = kept_votes(input, first_row);
      if constexpr (Forms) {
        Part::View::template each_vote<Rows>(input, first_row,
                                             [&](int n, V vote) HCAPS_LAMBDA { visit(n, own[n] = vote); });
      } else {
        Part::template each<Rows * Part::kSide>(Rows ? Rows * part.out_dim() : part.components(),
                                                [&](int n) HCAPS_LAMBDA { visit(n, own[n]); });
      }
    }
  };

  template <bool Forms = false, class Body>
  void each_vector(const Body& body) const {
    const Index size = part_.problem.window_inputs() * part_.components();
    for (int vector = 0; vector < part_.vectors_across; vector++) {
      body(View<Forms>{part_.view(window_, vector), votes_ + vector * size});
    }
  }
  template <class Body>
  void each_vector(bool is_first, const Body& body) const {
    is_first ? each_vector<true>(body) : each_vector<false>(body);
  }

  // What the forward pass left has gone cold. This is what the next steps, and the next window, read.
  void fetch_state(int r) const {
    const EmHistory<T>& history = part_.history;
    const Index fits = part_.vectors_across * history.gaussian_size();
    Lookahead ahead;
    ahead.add(history.couplings(r, window_), 0, part_.problem.window_inputs() * part_.problem.outputs);
    ahead.add(history.gaussian(r - 1, window_).centre, 0, fits);
    ahead.add(history.gaussian(r, window_).centre, fits, fits);
    ahead.spread_over(1);
    ahead.step();
  }

  // A vector of the row of a block's input n, in any plane.
  struct Row {
    int n, lanes;
    Index offset;

    HCAPS_INLINE V read(const T* plane) const { return load_first(plane + offset, lanes); }
    HCAPS_INLINE void write(T* plane, V value) const { store_first(plane + offset, value, lanes); }
    HCAPS_INLINE V or_else(V value, V padding) const {
      return lane_numbers<T>() < T(lanes) ? value : padding;
    }
  };

  template <class Body>
  HCAPS_INLINE void each_block(Body body) const {
    for (Index first = 0, inputs = part_.problem.window_inputs(); first < inputs; first += kBlock) {
      body(first, int(smaller(kBlock, inputs - first)));
    }
  }

  template <class Body>
  HCAPS_INLINE void each_row(Index first, int count, Body body) const {
    const Index outputs = part_.problem.outputs;
    for (Index start = 0; start < outputs; start += kLanes<T>) {
      const int lanes = smaller(kLanes<T>, outputs - start);
      for (int n = 0; n < count; n++) {
        body(Row{n, lanes, (first + n) * outputs + start});
      }
    }
  }

  // rows[n] joins the terms of input n, lane by lane.
  template <class Term, class Join>
  HCAPS_INLINE void reduce_rows(V (&rows)[kBlock], Index first, int count, Term term, Join join) const {
    const Index outputs = part_.problem.outputs;
    fill(rows + count, kBlock - count, splat(T(1)));
    each_row(first, count, [&](const Row& row) HCAPS_LAMBDA {
      const V value = term(row);
      rows[row.n] = row.offset == (first + row.n) * outputs ? value : join(rows[row.n], value);
    });
  }

  // Lane n has the sum of the terms of input n.
  template <class Term>
  HCAPS_INLINE V sum_rows(Index first, int count, Term term) const {
    V rows[kBlock];
    reduce_rows(rows, first, count, term, [](V a, V b) HCAPS_LAMBDA { return a + b; });
    return sum_each(rows);
  }

  const Part& part_;
  const Index window_;
  V* const votes_;  // [vector][input][component]
};

}  // namespace hcaps::cpu::HCAPS_ISA
