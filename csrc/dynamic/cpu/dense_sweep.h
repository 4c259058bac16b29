// One iteration's walk over the weights, forward or backward: agreement, softmax and transform. With the
// softmax over outputs, a group's votes wait in the cache for their couplings. They are added to the sums as
// the next group's votes take their place, so that their traffic hides behind that arithmetic.
#pragma once

#include "dynamic/cpu/dense_couplings.h"

namespace hcaps::cpu::HCAPS_ISA {

template <class T, int Width>
class DenseSweep {
  using V = Vector<T>;
  using Scratch = typename DenseBuffers<T, Width>::Scratch;
  static constexpr int kTile = Width * kLanes<T>;

 public:
  DenseSweep(const DenseBuffers<T, Width>& buffers, int iteration)
      : buffers_(buffers),
        problem_(buffers.problem),
        tiling_(buffers.tiling),
        couplings_(buffers, iteration),
        iteration_(iteration),
        probe_(problem_.is_backward() ? buffers.history.grad_sums(iteration)
               : iteration > 0        ? buffers.history.total(iteration)
                                      : nullptr) {
    if (probe_ && !problem_.over_inputs) {
      tiling_.set_group(buffers.voting_group);
    }
  }

  void run() const {
    const int pack = probe_ ? 0 : kPack;
    const int transform = !problem_.is_backward() || iteration_ > 0 ? kTransform : 0;
    if (!probe_ && problem_.is_uniform(iteration_)) {
      return walk("uniform transform", pack | kTransform);
    }
    if (!problem_.over_inputs) {
      return walk("sweep", pack | kAgree | kCouple | transform);
    }
    walk("agreement", pack | kAgree);
    couplings_.softmax_over_inputs();
    if (transform) {
      walk("transform", kTransform);
    }
  }

 private:
  enum Stage { kPack = 1, kAgree = 2, kCouple = 4, kTransform = 8 };

  struct Task {
    int stages;
    Range chunk, tiles;
    T* sums;
    Scratch scratch;
  };

  void walk(const char* name, int stages) const {
    const Index runs = buffers_.sweep_runs.count();
    parallel_for(name, buffers_.threads, tiling_.chunks.count() * runs, [&](Index task, int thread) {
      run_task({stages, tiling_.chunks[task / runs], buffers_.sweep_runs[task % runs],
                buffers_.partial_sums + task / runs * buffers_.capsules_size(), buffers_.scratch(thread)});
    });
  }

  void run_task(const Task& task) const {
    const bool keeps_votes = probe_ && task.stages & kAgree && task.stages & kTransform;
    if (task.stages & kTransform) {
      fill(task.sums + buffers_.capsule_at(task.tiles.begin, 0), buffers_.capsule_at(task.tiles.size(), 0));
    }
    Range waiting{task.chunk.begin, task.chunk.begin};  // the group whose votes are in the cache
    for (Index first = task.chunk.begin; first < task.chunk.end; first += tiling_.group) {
      const Range group = tiling_.group_at(first);
      const T* weights = buffers_.weights(group, task.scratch);
      if (problem_.batch_mean && probe_ && task.stages == kTransform) {
        couplings_.spread(task.scratch.spare_plane, group);
      }
      for (Index tile = task.tiles.begin; tile < task.tiles.end; tile++) {
        run_piece(task, {tile, group}, weights, keeps_votes ? &waiting : nullptr);
      }
      if (problem_.batch_mean && task.stages & kAgree) {
        couplings_.store_mean(task.scratch.planes, buffers_.plane_at(0, tiling_.group), group);
      }
      if (problem_.batch_mean && task.stages & kCouple) {
        couplings_.softmax_over_outputs(couplings_.plane + buffers_.plane_at({0, group}), {0, group});
        couplings_.spread(task.scratch.spare_plane, group);
      }
      waiting = group;
    }
    for (Index tile = task.tiles.begin; keeps_votes && tile < task.tiles.end; tile++) {
      Lookahead nothing;
      agree(task, {tile, {waiting.end, waiting.end}}, nullptr, &waiting, nothing);
    }
  }

  void run_piece(const Task& task, const Piece& piece, const T* weights, const Range* waiting) const {
    Lookahead ahead;
    look_ahead(ahead, task, piece);
    if (task.stages & kPack) {
      pack(piece);
    }
    T* logits = logits_of(task, piece);
    const Index size = buffers_.plane_at(0, piece.group.size());
    if (task.stages & kAgree) {
      probe_ ? agree(task, piece, weights, waiting, ahead) : fill(logits, size);
    }
    // The gradient of the returned coupling joins the agreement's.
    if (task.stages & kAgree && problem_.grad_coupling && iteration_ == problem_.last()) {
      T* given = task.scratch.spare_plane;
      read_tile(given, Width, tiling_.window(problem_.grad_coupling, problem_.outputs, piece));
      for (Index n = 0; n < size; n++) {
        logits[n] += given[n];
      }
    }
    if (task.stages & kCouple && !problem_.batch_mean) {
      couplings_.softmax_over_outputs(logits, piece);
    }
    if (task.stages & kTransform && masks_late()) {
      couplings_.mask_late(piece);
    }
    if (task.stages & kTransform && !waiting) {
      with_products<T, Width>(problem_.in_dim, problem_.out_dim,
                              [&](auto products) { transform(products, task, piece, weights, ahead); });
    }
  }

  void look_ahead(Lookahead& ahead, const Task& task, const Piece& piece) const {
    Piece next = tiling_.after(piece, task.tiles);
    if (next.group.begin == task.chunk.end && task.tiles.end < buffers_.tiles()) {  // the next task's start
      next = {task.tiles.end, tiling_.group_at(task.chunk.begin)};
    } else {
      ahead.add(tiling_.next_to_convert(problem_.weight, piece, task.tiles));
    }
    if (task.stages & kPack) {
      ahead.add(tiling_.window(problem_.u, problem_.in_dim, next));
    }
    buffers_.look_ahead_in_packed(ahead, next);
    buffers_.look_ahead_in_plane(ahead, couplings_.plane, next);
    if (task.stages & kCouple) {
      buffers_.look_ahead_in_plane(ahead, couplings_.operand(), next);
    }
    ahead.spread_over(piece.group.size() * problem_.outputs);
  }

  bool masks_late() const { return !problem_.is_backward() && problem_.masks_late(); }

  // Where a piece's agreements go.
  T* logits_of(const Task& task, const Piece& piece) const {
    return couplings_.plane && !problem_.batch_mean
               ? couplings_.plane + buffers_.plane_at(piece)
               : task.scratch.planes + (piece.tile - task.tiles.begin) * buffers_.plane_at(0, tiling_.group);
  }

  // What a piece's votes are multiplied by.
  const T* factors_of(const Task& task, const Piece& piece) const {
    return problem_.batch_mean ? task.scratch.spare_plane
           : masks_late()      ? buffers_.history.couplings(iteration_) + buffers_.plane_at(piece)
                               : logits_of(task, piece);
  }

  void pack(const Piece& piece) const {
    T* packed = buffers_.packed + buffers_.packed_at(piece);
    read_tile(packed, Width, tiling_.window(problem_.u, problem_.in_dim, piece));
    buffers_.clear_padding(packed, piece);
    if (buffers_.prior) {
      pack_prior(buffers_.prior + buffers_.plane_at(piece), piece);
    }
  }

  // The initial logits, with both masks folded in: minus infinity takes a pair out of either softmax.
  void pack_prior(T* prior, const Piece& piece) const {
    const Problem p = problem_;  // a copy, which the stores below cannot alias
    const Range samples = tiling_.tiles[piece.tile];
    const Index pairs = piece.group.size() * p.outputs;
    const Index run = p.logits_output_stride != 1          ? 1
                      : p.logits_input_stride == p.outputs ? pairs
                                                           : p.outputs;
    fill(prior, p.logits ? 0 : pairs * kTile);
    for (Index pair = 0; p.logits && pair < pairs; pair += run) {
      const Index first = samples.begin * p.logits_sample_stride + pair % p.outputs * p.logits_output_stride +
                          (piece.group.begin + pair / p.outputs) * p.logits_input_stride;
      read_tile(prior + pair * kTile, Width, {p.logits, first, p.logits_sample_stride, samples.size(), run});
    }
    for (Index b = 0; (p.input_mask || p.output_mask) && b < samples.size(); b++) {
      for (Index i = 0; i < piece.group.size(); i++) {
        const bool is_read = p.reads_input(samples.begin + b, piece.group.begin + i);
        for (Index j = 0; (!is_read || p.output_mask) && j < p.outputs; j++) {
          if (!is_read || !p.has_output(samples.begin + b, j)) {
            prior[(i * p.outputs + j) * kTile + b] = minus_infinity<T>();
          }
        }
      }
    }
  }

  void agree(const Task& task, const Piece& piece, const T* weights, const Range* waiting,
             Lookahead& ahead) const {
    with_products<T, Width>(problem_.in_dim, problem_.out_dim, [&](auto products) {
      if (!waiting) {
        return each_vote<false, false>(products, task, piece, weights, piece.group, ahead);
      }
      waiting->size() > 0 ? each_vote<true, true>(products, task, piece, weights, *waiting, ahead)
                          : each_vote<true, false>(products, task, piece, weights, *waiting, ahead);
    });
  }

  // The cache of votes is [tile][j][i][e].
  template <bool KeepsVotes, bool AddsWaiting, class Products>
  HCAPS_NOINLINE void each_vote(const Products products, const Task& task, const Piece piece,
                                const T* weights, Range waiting, Lookahead& ahead) const {
    const Index outputs = problem_.outputs, count = piece.group.size(), size = products.out_dim() * Width;
    const Index group = tiling_.group, tile_at = buffers_.capsule_at(piece.tile, 0);
    const V* u = vectors(buffers_.packed + buffers_.packed_at(piece));
    const V *probe = vectors(probe_ + tile_at), *factors = vectors(factors_of(task, {piece.tile, waiting}));
    V *logits = vectors(logits_of(task, piece)), *sums = vectors(task.sums + tile_at);
    V* cache = vectors(task.scratch.votes) + (piece.tile - task.tiles.begin) * outputs * group * size;

    for (Index j = 0; j < outputs; j++, probe += size, sums += size, cache += group * size) {
      const Index lead = tiling_.lead(j, products.matrix_size());
      for (Index i = 0; i < count; i++) {
        const Index pair = i * outputs + j;
        V logit[Width] = {}, factor[Width] = {}, *votes = cache + i * size;
        for (int part = 0; AddsWaiting && part < Width; part++) {
          factor[part] = factors[pair * Width + part];
        }
        ahead.step();
        products.votes(
            weights + pair * products.matrix_size(), lead, u + i * products.in_dim() * Width,
            [&](V vote, int e, int part) HCAPS_LAMBDA {
              logit[part] += vote * probe[e * Width + part];
              if (KeepsVotes) {
                votes[e * Width + part] = vote;
              }
            },
            [&](int e, int part) HCAPS_LAMBDA {
              if (AddsWaiting) {
                sums[e * Width + part] += factor[part] * votes[e * Width + part];
              }
            });
        for (int part = 0; part < Width; part++) {
          logits[pair * Width + part] = logit[part];
        }
      }
      if (AddsWaiting && count < waiting.size()) {
        products.template combine<true>(
            sums, waiting.size() - count,
            [&](int i, int part) HCAPS_LAMBDA { return factors[((count + i) * outputs + j) * Width + part]; },
            [&](int i) HCAPS_LAMBDA { return cache + (count + i) * size; });
      }
    }
  }

  // Without votes at hand, the coupling scales u, which is E times less work than scaling the votes.
  template <class Products>
  HCAPS_NOINLINE void transform(const Products products, const Task& task, const Piece piece,
                                const T* weights, Lookahead& ahead) const {
    const bool uniform = !probe_ && problem_.is_uniform(iteration_);
    const Index outputs = problem_.outputs, count = piece.group.size(), size = products.in_dim() * Width;
    const V* u = vectors(buffers_.packed + buffers_.packed_at(piece));
    const V* factors = vectors(factors_of(task, piece));
    const T scale = uniform ? problem_.template uniform_coupling<T>() : 1;
    V *scaled = vectors(task.scratch.inputs), *sums = vectors(task.sums + buffers_.capsule_at(piece.tile, 0));
    for (Index j = 0; j < outputs; j++, sums += products.out_dim() * Width) {
      for (Index i = 0; !uniform && i < count; i++) {
        products.scale_rows(scaled + i * size, factors + (i * outputs + j) * Width, u + i * size,
                            products.in_dim());
      }
      products.transform(sums, scale, weights + j * products.matrix_size(), tiling_.input_weights,
                         tiling_.lead(j, products.matrix_size()), uniform ? u : scaled, count, ahead);
    }
  }

  const DenseBuffers<T, Width>& buffers_;
  const Problem& problem_;
  Tiling tiling_;
  const DenseCouplings<T, Width> couplings_;
  const int iteration_;
  const T* const probe_;  // the capsules that the votes are compared with; none in the first forward sweep
};

}  // namespace hcaps::cpu::HCAPS_ISA
