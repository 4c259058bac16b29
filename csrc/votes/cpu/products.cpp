// All wanted derivatives of T in one walk over the weights. For each pair, with x its capsule:
//   y = W' x     by_plane = y . u     by_u += plane y     by_weight += (plane x) u'     by_capsules += W
//   (plane u)
// The samples of a tile are the last axis of every buffer.
#include "votes/cpu/products.h"

#include "votes/cpu/weight_gradient.h"

namespace hcaps::cpu::HCAPS_ISA {
namespace {

template <class T, int Width>
class VoteProducts {
  using V = Vector<T>;
  static constexpr int kTile = Width * kLanes<T>;

 public:
  static void run(const VoteProblem& problem, int threads, const Allocator& allocate) {
    const VoteProducts self(problem, threads, allocate);
    if (problem.capsules) {
      self.each_capsules(problem.capsules, [&](const Window& window, Index at) {
        read_tile(self.capsules_ + at, Width, window);
      });
    }
    parallel_for("products", self.threads_, self.task_count(),
                 [&](Index task, int thread) { self.walk(task, thread); });
    self.by_weight_.add_runs(self.threads_);
    if (problem.by_capsules) {
      self.each_capsules(problem.by_capsules, [&](const Window& window, Index at) {
        add_up(self.sums_ + at, window.columns * kTile, self.spans_.count(), self.capsules_size());
        write_tile(window, self.sums_ + at, Width);
      });
    }
  }

 private:
  // Each thread's own, for one piece.
  struct Scratch {
    T *weight, *other_weight, *by_weight;  // for those that cannot be used in place
    T *u, *other_u, *by_u;                 // [i][r][d]
    T *plane, *by_plane;                   // [i][j]
    T *scaled_u, *turned_u, *other_vote, *grad_vote;
  };

  struct Matrices {
    const T *weight, *other_weight;
    T* by_weight;
    bool adds;  // to by_weight
  };

  VoteProducts(const VoteProblem& problem, int threads, const Allocator& allocate)
      : problem_(problem),
        input_size_(problem.rows * problem.in_dim),
        sample_size_(problem.outputs * problem.rows * problem.out_dim),
        tiling_(problem, problem.rows, kTile),
        threads_(threads_for(double(capsules_size()) * problem.inputs * problem.in_dim, threads)),
        spans_(problem.by_capsules ? tiling_.chunks : tiling_.spans(threads_)),
        runs_(problem.by_weight ? tiling_.runs : free_runs()),
        by_weight_(problem.by_weight, tiling_, problem.in_dim) {
    lay_out(allocate, [&](Arena& workspace) {
      capsules_ = workspace.take<T>(problem.capsules ? capsules_size() : 0);
      sums_ = workspace.take<T>(problem.by_capsules ? spans_.count() * capsules_size() : 0);
      by_weight_.carve(workspace);
      scratch_.carve(workspace, smaller(threads_, task_count()), [&](Arena& arena) { carve_scratch(arena); });
    });
  }

  // Without a sum over samples, tiles are grouped only to share their weights.
  Pieces free_runs() const {
    const Index tiles = tiling_.tiles.count(), most = problem_.inputs > tiling_.group ? 4 : 64;
    return {tiles, clamp(tiles * spans_.count() / (8 * threads_), 1, most)};
  }
  Index task_count() const { return spans_.count() * runs_.count(); }
  Index capsules_size() const { return tiling_.tiles.count() * sample_size_ * kTile; }

  Scratch carve_scratch(Arena& arena) const {
    const auto matrices = [&](const Tensor& tensor) {
      return arena.take<T>(tensor && tensor.dtype != kDtypeOf<T> ? tiling_.group * tiling_.input_weights : 0);
    };
    const auto rows = [&](const Tensor& tensor, Index size) {
      return arena.take<T>(tensor ? tiling_.group * size * kTile : 0);
    };
    const VoteProblem& p = problem_;
    return {matrices(p.weight),
            matrices(p.other_weight),
            by_weight_.carve_spare(arena),
            rows(p.u, input_size_),
            rows(p.other_u, input_size_),
            rows(p.by_u, input_size_),
            rows(p.plane, p.outputs),
            rows(p.by_plane, p.outputs),
            rows(p.by_capsules, p.in_dim),
            rows(p.by_weight, p.rows * round_up(p.in_dim, kGradientLanes<T>)),
            arena.take<T>(p.out_dim * kTile),
            arena.take<T>(p.out_dim * kTile)};
  }

  // body(window of the tensor, offset in a buffer of capsules)
  template <class Body>
  void each_capsules(const Tensor& tensor, const Body& body) const {
    const Pieces columns{sample_size_, 64};
    parallel_for("capsules", threads_, tiling_.tiles.count() * columns.count(), [&](Index task, int) {
      const Range samples = tiling_.tiles[task / columns.count()], part = columns[task % columns.count()];
      body({tensor, samples.begin * sample_size_ + part.begin, sample_size_, samples.size(), part.size()},
           samples.begin * sample_size_ + part.begin * kTile);
    });
  }

  void walk(Index task, int thread) const {
    Arena arena = scratch_.of(thread);
    const Scratch scratch = carve_scratch(arena);
    const Index span = task / runs_.count(), run = task % runs_.count();
    const Range tiles = runs_[run];
    T* sums = problem_.by_capsules ? sums_ + span * capsules_size() : nullptr;
    if (sums) {
      fill(sums + tiles.begin * sample_size_ * kTile, tiles.size() * sample_size_ * kTile);
    }
    for (Index first = spans_[span].begin; first < spans_[span].end; first += tiling_.group) {
      const Range group = tiling_.group_at(first);
      const Index offset = first * tiling_.input_weights, count = group.size() * tiling_.input_weights;
      Matrices matrices{widened(problem_.weight, offset, count, scratch.weight),
                        widened(problem_.other_weight, offset, count, scratch.other_weight),
                        by_weight_.open(run, group, scratch.by_weight), false};
      for (Piece piece{tiles.begin, group}; piece.tile < tiles.end; piece.tile++, matrices.adds = true) {
        Lookahead ahead;
        look_ahead(ahead, piece, run);
        run_piece(piece, matrices, sums, scratch, ahead);
      }
      by_weight_.close(run, group, scratch.by_weight);
    }
  }

  void look_ahead(Lookahead& ahead, const Piece& piece, Index run) const {
    const VoteProblem& p = problem_;
    const Piece next = tiling_.after(piece, runs_[run]);
    // The results of this piece are written at its end.
    ahead.add(tiling_.window(p.by_u, input_size_, piece));
    ahead.add(tiling_.window(p.by_plane, p.outputs, piece));
    ahead.add(tiling_.window(p.u, input_size_, next));
    ahead.add(tiling_.window(p.other_u, input_size_, next));
    ahead.add(tiling_.window(p.plane, p.outputs, next));
    for (const Tensor& matrices : {p.weight, p.other_weight, by_weight_.of_run(run)}) {
      ahead.add(tiling_.next_to_convert(matrices, piece, runs_[run]));
    }
    ahead.spread_over(piece.group.size() * p.outputs * p.rows * (bool(p.by_capsules) + walks_pairs()));
  }

  bool walks_pairs() const { return problem_.by_plane || problem_.by_u || problem_.by_weight; }

  void run_piece(const Piece& piece, const Matrices& matrices, T* sums, const Scratch& scratch,
                 Lookahead& ahead) const {
    const VoteProblem& p = problem_;
    const auto read = [&](T* tile, const Tensor& tensor, Index size) {
      if (tensor) {
        read_tile(tile, Width, tiling_.window(tensor, size, piece));
      }
    };
    read(scratch.u, p.u, input_size_);
    read(scratch.other_u, p.other_u, input_size_);
    read(scratch.plane, p.plane, p.outputs);
    fill(scratch.by_u, p.by_u ? piece.group.size() * input_size_ * kTile : 0);
    const Index at = piece.tile * sample_size_ * kTile;
    with_products<T, Width>(p.in_dim, p.out_dim, [&](auto products) {
      if (sums) {
        transform(products, vectors(sums + at), matrices.weight, piece.group.size(), scratch, ahead);
      }
      if (walks_pairs()) {
        each_pair(products, vectors(capsules_ + at), matrices, piece.group.size(), scratch, ahead);
      }
    });
    if (p.by_plane) {
      write_tile(tiling_.window(p.by_plane, p.outputs, piece), scratch.by_plane, Width);
    }
    if (p.by_u) {
      write_tile(tiling_.window(p.by_u, input_size_, piece), scratch.by_u, Width);
    }
  }

  template <class Products>
  HCAPS_NOINLINE void transform(const Products products, V* sums, const T* weight, int count,
                                const Scratch scratch, Lookahead& ahead) const {
    const Index outputs = problem_.outputs, rows = problem_.rows, size = products.in_dim() * Width;
    for (Index j = 0; j < outputs; j++) {
      for (Index r = 0; r < rows; r++, sums += products.out_dim() * Width) {
        for (Index i = 0; i < count; i++) {
          products.scale_rows(vectors(scratch.scaled_u) + i * size,
                              vectors(scratch.plane) + (i * outputs + j) * Width,
                              vectors(scratch.u) + (i * rows + r) * size, products.in_dim());
        }
        products.transform(sums, 1, weight + j * products.matrix_size(), tiling_.input_weights,
                           tiling_.lead(j, products.matrix_size()), vectors(scratch.scaled_u), count, ahead);
      }
    }
  }

  template <class Products>
  HCAPS_NOINLINE void each_pair(const Products products, const V* capsules, const Matrices matrices,
                                int count, const Scratch scratch, Lookahead& ahead) const {
    const Index outputs = problem_.outputs, rows = problem_.rows;
    const Index size = products.in_dim() * Width, turned_size = products.padded_in_dim() * Width;
    const bool by_plane = bool(problem_.by_plane), by_u = bool(problem_.by_u);
    for (Index row = 0; matrices.by_weight && row < count * rows; row++) {
      products.turn(vectors(scratch.turned_u) + row * turned_size, vectors(scratch.u) + row * size);
    }
    for (Index j = 0; j < outputs; j++) {
      const Index lead = tiling_.lead(j, products.matrix_size());
      for (Index i = 0; i < count; i++) {
        const Index pair = i * outputs + j, matrix = pair * products.matrix_size();
        const V* factor = vectors(scratch.plane) + pair * Width;
        V agreement[Width] = {};
        for (Index r = 0, row = i * rows; r < rows; r++, row++) {
          ahead.step();
          const V* x = capsules + (j * rows + r) * products.out_dim() * Width;
          if (matrices.other_weight) {
            V* vote = vectors(scratch.other_vote);
            products.votes(
                matrices.other_weight + matrix, lead, vectors(scratch.other_u) + row * size,
                [&](V value, int e, int part) HCAPS_LAMBDA { vote[e * Width + part] = value; },
                [](int, int) {});
            x = vote;
          }
          if (matrices.by_weight) {
            products.scale_rows(vectors(scratch.grad_vote), factor, x, products.out_dim());
          }
          if (by_plane || by_u) {
            const V* u = as_base(vectors(scratch.u) + row * size);
            V* grad_u = as_base(vectors(scratch.by_u) + row * size);
            products.pull_back(matrices.weight + matrix, lead, x, [&](V y, int d, int part) HCAPS_LAMBDA {
              if (by_plane) {
                agreement[part] += y * u[d * Width + part];
              }
              if (by_u) {
                grad_u[d * Width + part] += y * factor[part];
              }
            });
          }
          if (matrices.by_weight) {
            products.weight_gradient(
                matrices.by_weight + pair * products.out_dim() * products.padded_in_dim(), lead,
                vectors(scratch.grad_vote), vectors(scratch.turned_u) + row * turned_size,
                matrices.adds || r > 0);
          }
        }
        for (int part = 0; by_plane && part < Width; part++) {
          vectors(scratch.by_plane)[pair * Width + part] = agreement[part];
        }
      }
    }
  }

  const VoteProblem& problem_;
  const Index input_size_, sample_size_;  // R D and J R E
  const Tiling tiling_;
  const int threads_;
  const Pieces spans_, runs_;  // a task has one of each
  WeightGradient<T> by_weight_;
  T* capsules_;  // [tile][j][r][e]
  T* sums_;      // the same for each span
  ThreadMemory scratch_;
};

}  // namespace

void products_in_tiles(const VoteProblem& problem, int threads, const Allocator& allocate) {
  run_in_tiles<VoteProducts>(problem.precision, problem.batch, problem, threads, allocate);
}

}  // namespace hcaps::cpu::HCAPS_ISA
