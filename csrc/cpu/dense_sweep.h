// One iteration's walk over the weights, forward or backward: agreement, softmax and transform. With the
// softmax over outputs all three run on a group of inputs while its matrices are in cache.
#pragma once

#include "cpu/dense_buffers.h"
#include "cpu/softmax.h"

namespace hcaps::cpu::HCAPS_ISA {

template <class Products>
class DenseSweep {
  using T = typename Products::Real;
  using V = Vector<T>;
  static constexpr int kWidth = Products::kWidth, kTile = Products::kTile;

 public:
  DenseSweep(const DenseBuffers<Products>& buffers, int iteration)
      : buffers_(buffers), problem_(buffers.problem), history_(buffers.history), iteration_(iteration) {
    if (problem_.is_backward()) {
      probe_ = history_.grad_sums(iteration);
      plane_ = history_.grad_logits(iteration);
    } else if (!problem_.is_uniform(iteration)) {
      if (iteration > 0) probe_ = history_.total(iteration);
      const bool stored = problem_.keeps_plane(iteration) || problem_.over_inputs || problem_.masks_late();
      if (stored) plane_ = history_.probabilities(iteration);
    }
  }

  void run() const {
    const int transform = !problem_.is_backward() || iteration_ > 0 ? kTransform : 0;
    if (problem_.is_uniform(iteration_)) return walk("uniform transform", kTransform);
    if (!problem_.over_inputs) return walk("sweep", kAgree | kCouple | transform);
    walk("agreement", kAgree);
    parallel_for("softmax", buffers_.threads, buffers_.plan.tiles * problem_.outputs, [&](Index task, int) {
      const Index offset = buffers_.plane_at(task / problem_.outputs, 0, task % problem_.outputs);
      couple(plane_ + offset, offset, {problem_.inputs, problem_.outputs * kWidth, false});
    });
    if (transform) walk("transform", kTransform);
  }

 private:
  enum Stage { kAgree = 1, kCouple = 2, kTransform = 4 };

  void walk(const char* name, int stages) const {
    const DensePlan& plan = buffers_.plan;
    const Index runs = plan.sweep_tiles.count();
    parallel_for(name, buffers_.threads, plan.chunks.count() * runs, [&](Index task, int thread) {
      const auto scratch = buffers_.scratch(thread);
      const Range chunk = plan.chunks[task / runs], tiles = plan.sweep_tiles[task % runs];
      T* sums = buffers_.partial_sums + task / runs * buffers_.capsules_size();
      if (stages & kTransform)
        fill(sums + buffers_.capsule_at(tiles.begin, 0), buffers_.capsule_at(tiles.size(), 0));

      for (Index first = chunk.begin; first < chunk.end; first += plan.groups.step) {
        const Range group = plan.groups[first / plan.groups.step];
        const T* weights = buffers_.weights(group, scratch);
        for (Index tile = tiles.begin; tile < tiles.end; tile++) {
          const Index offset = buffers_.plane_at(tile, first);
          T* plane = plane_ ? plane_ + offset : scratch.plane;
          if (stages & kAgree) agree(plane, weights, tile, group);
          for (Index i = 0; stages & kCouple && i < group.size(); i++) {
            const Index row = buffers_.plane_at(0, i);
            couple(plane + row, offset + row, {problem_.outputs, kWidth, false});
          }
          if (!(stages & kTransform)) continue;
          if (!problem_.is_backward() && problem_.masks_late()) plane = mask_late(tile, group);
          transform(sums + buffers_.capsule_at(tile, 0), plane, weights, tile, group, scratch.inputs);
        }
      }
    });
  }

  void agree(T* plane, const T* weights, Index tile, Range group) const {
    const Products products = buffers_.products;
    const Index outputs = problem_.outputs, columns = group.size() * outputs;
    if (!probe_) return fill(plane, columns * kTile);

    // The gradient of the returned coupling joins the agreement's.
    const bool adds = problem_.grad_coupling && iteration_ == problem_.last();
    if (adds) {
      const Index pitch = problem_.inputs * outputs;
      read_tile<kWidth>(plane, problem_.grad_coupling, tile * kTile * pitch + group.begin * outputs, pitch,
                        buffers_.samples_in(tile), columns);
    }
    const V* u = vectors(buffers_.packed + buffers_.packed_at(tile, group.begin));
    const Index matrix_size = buffers_.matrix_size();
    for (Index j = 0; j < outputs; j++) {
      const V* probe = vectors(probe_ + buffers_.capsule_at(tile, j));
      for (Index i = 0; i < group.size(); i++) {
        V logit[kWidth], *target = vectors(plane) + (i * outputs + j) * kWidth;
        products.agreement(logit, weights + (i * outputs + j) * matrix_size,
                           u + i * products.in_dim() * kWidth, probe);
        for (int part = 0; part < kWidth; part++)
          target[part] = adds ? target[part] + logit[part] : logit[part];
      }
    }
  }

  // `offset` is where `values` lie, or would lie, in a whole plane.
  void couple(T* values, Index offset, SoftmaxAxis axis) const {
    for (int lane = 0; lane < kTile; lane += kLanes<T>) {
      const Index at = offset + lane;
      if (problem_.is_backward()) {
        softmax_backward(values + lane, history_.couplings(iteration_) + at,
                         history_.probabilities(iteration_) + at, axis);
      } else {
        softmax<T>(values + lane, buffers_.prior ? buffers_.prior + at : nullptr, axis, problem_.leaky);
      }
    }
  }

  T* mask_late(Index tile, Range group) const {
    T* couplings = history_.couplings(iteration_);
    for (Index i = group.begin; i < group.end; i++) {
      bool present[kTile] = {};
      for (Index b = 0; b < buffers_.samples_in(tile); b++)
        present[b] = problem_.has_input(tile * kTile + b, i);
      for (Index n = buffers_.plane_at(tile, i); n < buffers_.plane_at(tile, i + 1); n += kTile) {
        for (int b = 0; b < kTile; b++) couplings[n + b] = present[b] ? plane_[n + b] : 0;
      }
    }
    return couplings + buffers_.plane_at(tile, group.begin);
  }

  // The coupling scales u, which is E times less work than scaling the votes.
  void transform(T* sums, const T* plane, const T* weights, Index tile, Range group, T* scaled_u) const {
    const Products products = buffers_.products;
    const Index outputs = problem_.outputs;
    const V* u = vectors(buffers_.packed + buffers_.packed_at(tile, group.begin));
    V* scaled = vectors(scaled_u);
    const bool uniform = problem_.is_uniform(iteration_);
    if (uniform) {
      const T coupling = problem_.template uniform_coupling<T>();
      for (Index n = 0; n < group.size() * products.in_dim() * kWidth; n++) scaled[n] = coupling * u[n];
    }
    for (Index j = 0; j < outputs; j++) {
      for (Index i = 0, n = 0; !uniform && i < group.size(); i++) {
        V coupling[kWidth];
        for (int part = 0; part < kWidth; part++)
          coupling[part] = vectors(plane)[(i * outputs + j) * kWidth + part];
        for (int d = 0; d < products.in_dim(); d++) {
          for (int part = 0; part < kWidth; part++, n++) scaled[n] = coupling[part] * u[n];
        }
      }
      products.transform(vectors(sums) + j * products.out_dim() * kWidth,
                         weights + j * buffers_.matrix_size(), buffers_.input_weights(), scaled,
                         group.size());
    }
  }

  const DenseBuffers<Products>& buffers_;
  const Problem& problem_;
  const History<T>& history_;
  const int iteration_;
  const T* probe_ = nullptr;  // the capsules that the votes are compared with
  T* plane_ = nullptr;        // null: the couplings stay in each thread's scratch
};

}  // namespace hcaps::cpu::HCAPS_ISA
