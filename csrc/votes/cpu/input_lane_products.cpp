// All wanted derivatives of T in one walk over the weights, with a block of inputs in the lanes. For each
// pair, with x its capsule:
//   y = W' x     by_plane = y . u     by_u += plane y     by_weight = (plane x) u'     by_capsules += plane W
//   u
#include "platform/cpu/pages.h"
#include "votes/cpu/input_lanes.h"
#include "votes/cpu/products.h"

namespace hcaps::cpu::HCAPS_ISA {
namespace {

// The problem of some of the samples.
VoteProblem part_of(const VoteProblem& whole, Range samples) {
  VoteProblem part = whole;
  const Index first = samples.begin;
  part.batch = samples.size();
  for (Tensor* tensor : {&part.plane, &part.by_plane}) {
    *tensor = advanced(*tensor, first * whole.inputs * whole.outputs);
  }
  for (Tensor* tensor : {&part.capsules, &part.by_capsules}) {
    *tensor = advanced(*tensor, first * whole.outputs * whole.rows * whole.out_dim);
  }
  for (Tensor* tensor : {&part.u, &part.other_u, &part.by_u}) {
    *tensor = advanced(*tensor, first * whole.inputs * whole.rows * whole.in_dim);
  }
  return part;
}

template <class T>
class InputLaneProducts {
  using V = Vector<T>;

 public:
  // After tiles, by_weight holds their part.
  static void run(const VoteProblem& problem, bool follows_tiles, int threads, const Allocator& allocate) {
    const InputLaneProducts self(problem, follows_tiles, threads, allocate);
    parallel_for("products", self.threads_, self.lanes_.chunks.count(),
                 [&](Index chunk, int thread) { self.walk(chunk, thread); });
    if (problem.by_capsules) {
      self.write_capsules();
    }
  }

 private:
  // Each thread's own, for one block.
  struct Scratch {
    V* slice;                   // [e][d]
    V *u, *other_u, *by_u, *y;  // [b][r][d]
    V *plane, *by_plane;        // [b][j]
    V *x, *votes;               // [b][r][e]
  };

  InputLaneProducts(const VoteProblem& problem, bool follows_tiles, int threads, const Allocator& allocate)
      : problem_(problem),
        lanes_(problem),
        rows_(problem.batch * problem.rows),
        threads_(threads_for(double(rows_ + 1) * problem.inputs * problem.outputs * lanes_.matrix_size(),
                             threads)),
        follows_tiles_(follows_tiles) {
    const Index count = problem.capsules ? rows_ * problem.outputs * problem.out_dim : 0;
    T* spare;
    lay_out(allocate, [&](Arena& workspace) {
      spare = workspace.take<T>(count);
      sums_ = workspace.take<T>(lanes_.chunks.count() * sums_size());
      scratch_.carve(workspace, smaller(threads_, lanes_.chunks.count()),
                     [&](Arena& arena) { carve_scratch(arena); });
    });
    capsules_ = widened(problem.capsules, 0, count, spare);
  }

  Index sums_size() const {
    return problem_.by_capsules ? rows_ * problem_.outputs * lanes_.padded_out_dim() : 0;
  }

  // Of row r of sample b, among the capsules [b][j][r].
  Index capsule_at(Index b, Index j, Index r) const { return (b * problem_.outputs + j) * problem_.rows + r; }

  Scratch carve_scratch(Arena& arena) const {
    const Index inputs = rows_ * problem_.in_dim, pairs = problem_.batch * problem_.outputs;
    const auto take = [&](Index count) { return arena.take<V>(count); };
    const VoteProblem& p = problem_;
    const bool has_x = p.by_plane || p.by_u || p.by_weight;
    return {take(lanes_.slice_size()),
            take(p.u ? inputs : 0),
            take(p.other_u ? inputs : 0),
            take(p.by_u ? inputs : 0),
            take(has_x ? inputs : 0),
            take(p.plane ? pairs : 0),
            take(p.by_plane ? pairs : 0),
            take(has_x ? rows_ * p.out_dim : 0),
            take(p.by_capsules ? rows_ * p.out_dim : 0)};
  }

  void walk(Index chunk, int thread) const {
    const VoteProblem& p = problem_;
    Arena arena = scratch_.of(thread);
    const Scratch scratch = carve_scratch(arena);
    const Index input_size = p.rows * p.in_dim;
    T* sums = sums_ + chunk * sums_size();
    fill(sums, sums_size());
    for (Index block = lanes_.chunks[chunk].begin; block < lanes_.chunks[chunk].end; block++) {
      const auto read = [&](V* target, const Tensor& tensor, Index size) {
        for (Index b = 0; tensor && b < p.batch; b++) {
          read_tile(reinterpret_cast<T*>(target + b * size), 1, lanes_.window(tensor, size, b, block));
        }
      };
      const auto write = [&](const Tensor& tensor, V* source, Index size) {
        for (Index b = 0; tensor && b < p.batch; b++) {
          write_tile(lanes_.window(tensor, size, b, block), reinterpret_cast<T*>(source + b * size), 1);
        }
      };
      read(scratch.u, p.u, input_size);
      read(scratch.other_u, p.other_u, input_size);
      read(scratch.plane, p.plane, p.outputs);
      fill(scratch.by_u, p.by_u ? p.batch * input_size : 0, V{});
      for (Index j = 0; j < p.outputs; j++) {
        run_output(block, j, sums, scratch);
      }
      write(p.by_plane, scratch.by_plane, p.outputs);
      write(p.by_u, scratch.by_u, input_size);
    }
  }

  void run_output(Index block, Index j, T* sums, const Scratch& scratch) const {
    const VoteProblem& p = problem_;
    const bool pulls_back = p.by_plane || p.by_u;
    if (pulls_back || p.by_weight) {
      p.other_weight ? write_other_votes(block, j, scratch) : spread_capsules(j, scratch);
    }
    if (p.by_capsules || pulls_back) {
      lanes_.each_slice(scratch.slice, p.weight, block, j, [&](Range slice) {
        if (p.by_capsules) {
          lanes_.votes(scratch.votes, scratch.slice, slice, scratch.u, rows_);
        }
        if (pulls_back) {
          lanes_.pull_back(scratch.y, scratch.slice, slice, scratch.x, rows_, false);
        }
      });
    }
    if (p.by_capsules) {
      transform(sums, j, scratch);
    }
    if (pulls_back) {
      use_pulled_back(j, scratch);
    }
    if (!p.by_weight) {
      return;
    }
    // Scaling u is less work than scaling x, since D is usually the smaller.
    for (Index b = 0, size = p.rows * p.in_dim; b < p.batch; b++) {
      const V factor = scratch.plane[b * p.outputs + j];
      for (Index n = b * size; n < (b + 1) * size; n++) {
        scratch.y[n] = factor * scratch.u[n];
      }
    }
    lanes_.write_weight_gradient(p.by_weight, block, j, scratch.x, scratch.y, rows_, follows_tiles_,
                                 scratch.slice);
  }

  void write_other_votes(Index block, Index j, const Scratch& scratch) const {
    lanes_.each_slice(scratch.slice, problem_.other_weight, block, j, [&](Range slice) {
      lanes_.votes(scratch.x, scratch.slice, slice, scratch.other_u, rows_);
    });
  }

  void transform(T* sums, Index j, const Scratch& scratch) const {
    const V* vote = scratch.votes;
    for (Index b = 0; b < problem_.batch; b++) {
      for (Index r = 0; r < problem_.rows; r++, vote += problem_.out_dim) {
        lanes_.transform(sums + capsule_at(b, j, r) * lanes_.padded_out_dim(),
                         scratch.plane[b * problem_.outputs + j], vote);
      }
    }
  }

  void spread_capsules(Index j, const Scratch scratch) const {
    for (Index b = 0, size = problem_.rows * problem_.out_dim; b < problem_.batch; b++) {
      const T* capsule = capsules_ + capsule_at(b, j, 0) * problem_.out_dim;
      for (Index n = 0; n < size; n++) {
        scratch.x[b * size + n] = splat(capsule[n]);
      }
    }
  }

  void use_pulled_back(Index j, const Scratch scratch) const {
    for (Index b = 0, size = problem_.rows * problem_.in_dim; b < problem_.batch; b++) {
      const Index pair = b * problem_.outputs + j, first = b * size;
      if (problem_.by_plane) {
        scratch.by_plane[pair] = lanes_.dot(scratch.y + first, scratch.u + first, size);
      }
      if (problem_.by_u) {
        const V factor = scratch.plane[pair];
        for (Index n = first; n < first + size; n++) {
          scratch.by_u[n] += factor * scratch.y[n];
        }
      }
    }
  }

  void write_capsules() const {
    const Index chunks = lanes_.chunks.count(), pitch = lanes_.padded_out_dim();
    const Pieces pieces{rows_ * problem_.outputs, 64};
    parallel_for(
        "capsules", threads_for(chunks * sums_size(), threads_), pieces.count(), [&](Index task, int) {
          const Range piece = pieces[task];
          add_up(sums_ + piece.begin * pitch, piece.size() * pitch, chunks, sums_size());
          for (Index n = piece.begin; n < piece.end; n++) {
            write_row(problem_.by_capsules, n * problem_.out_dim, sums_ + n * pitch, problem_.out_dim);
          }
        });
  }

  const VoteProblem& problem_;
  const InputLanes<T> lanes_;
  const Index rows_;  // B R
  const int threads_;
  const bool follows_tiles_;
  const T* capsules_;  // [b][j][r][e]
  T* sums_;            // the same with e padded, for each chunk
  ThreadMemory scratch_;
};

template <class T>
void multiply_in(const VoteProblem& problem, int threads, const Allocator& allocate) {
  const Index tiled = samples_in_tiles<T>(problem.batch, problem.inputs);
  if (tiled > 0) {
    products_in_tiles(part_of(problem, {0, tiled}), threads, allocate);
  }
  if (tiled < problem.batch) {
    InputLaneProducts<T>::run(part_of(problem, {tiled, problem.batch}), tiled > 0, threads, allocate);
  }
}

}  // namespace

void vote_products(const VoteProblem& problem, int threads, const Allocator& allocate) {
  const Index inputs = problem.batch * problem.inputs;
  prefer_huge_pages(problem.by_plane, inputs * problem.outputs);
  prefer_huge_pages(problem.by_u, inputs * problem.rows * problem.in_dim);
  prefer_huge_pages(problem.by_weight, problem.inputs * problem.outputs * problem.out_dim * problem.in_dim);
  (problem.precision == Dtype::kFloat64 ? multiply_in<double> : multiply_in<float>)(problem, threads,
                                                                                    allocate);
}

}  // namespace hcaps::cpu::HCAPS_ISA
