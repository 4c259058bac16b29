// The activation steps, with a capsule's length in each lane. They take one output of a tile of samples,
// stored [e][sample], or up to a vector's worth of outputs of one sample, stored [j][e] and padded with
// zeros.
#pragma once

#include "dynamic/history.h"
#include "platform/cpu/copies.h"
#include "squash/cpu/lanes.h"

namespace hcaps::cpu::HCAPS_ISA {

template <class T, int Samples>
struct CapsuleSteps {
  using V = Vector<T>;

  const Problem& problem;
  const History<T>& history;
  Index first_sample, first_output, outputs;
  Index offset;  // of these capsules in History's buffers

  // `pending` is the transform's result, and is overwritten.
  void activate(int r, T* pending) const {
    V *sums = ours(history.sums(r)), *values = vectors(pending);
    const Index count = outputs * size();
    if (problem.bias) {
      add_bias(values);
    }
    PerCapsule scale = dots(values, values);
    for (V& part : scale.parts) {
      part = scales<T>(problem.activation_at(r), part);
    }
    each_vector([&](Index n, int capsule) HCAPS_LAMBDA {
      sums[n] = values[n];
      values[n] *= scale[capsule];
    });
    clear_masked(pending);

    if (r == problem.last()) {
      return write(problem.v, pending);
    }
    V* total = ours(history.total(r + 1));
    const V* earlier = r > 0 && problem.accumulate ? ours(history.total(r)) : nullptr;
    for (Index n = 0; n < count; n++) {
      total[n] = earlier ? earlier[n] + values[n] : values[n];
    }
  }

  void activate_backward(int r, T* pending) const {
    V *values = vectors(pending), *grad_sums = ours(history.grad_sums(r));
    const V* sums = ours(history.sums(r));
    const Index count = outputs * size();
    if (r == problem.last()) {
      read(pending, problem.grad_v);
    } else {
      V* total = ours(history.grad_total());
      const bool adds = r + 1 < problem.last() && problem.accumulate;
      for (Index n = 0; n < count; n++) {
        total[n] = values[n] += adds ? total[n] : V{};
      }
    }
    PerCapsule scale = dots(sums, sums), radial = dots(sums, values);
    for (int part = 0; part < kWidth; part++) {
      radial.parts[part] = radials<T>(problem.activation_at(r), scale.parts[part], radial.parts[part]);
      scale.parts[part] = scales<T>(problem.activation_at(r), scale.parts[part]);
    }
    each_vector([&](Index n, int capsule)
                    HCAPS_LAMBDA { grad_sums[n] = scale[capsule] * values[n] + radial[capsule] * sums[n]; });
    clear_masked(history.grad_sums(r) + offset);

    if (!problem.grad_bias || r > 0) {
      return;
    }
    for (Index n = 0; n < count; n++) {
      values[n] = grad_sums[n];
      for (int later = 1; later < problem.iterations; later++) {
        values[n] += ours(history.grad_sums(later))[n];
      }
    }
    write(problem.grad_bias, pending);
  }

 private:
  static constexpr bool kIsAlone = Samples == 1;
  static constexpr int kWidth = ceil_div(Samples, kLanes<T>);

  // A number for each capsule.
  struct PerCapsule {
    V parts[kWidth];

    // The numbers that go with the vectors of one output, or of one part of the tile.
    V operator[](int capsule) const { return kIsAlone ? splat(parts[0][capsule]) : parts[capsule]; }
  };

  Index size() const { return ceil_div(problem.out_dim * Samples, kLanes<T>); }  // of an output, in vectors
  Index samples() const { return smaller(Samples, problem.batch - first_sample); }
  V* ours(T* capsules) const { return vectors(capsules + offset); }

  // body(index of a vector, index for PerCapsule)
  template <class Body>
  HCAPS_INLINE void each_vector(const Body& body) const {
    const Index length = size(), count = kIsAlone ? outputs : kWidth;
    for (int capsule = 0; capsule < count; capsule++) {
      for (Index n = 0; n < length; n += kWidth) {
        body(n + capsule * (kIsAlone ? length : 1), capsule);
      }
    }
  }

  PerCapsule dots(const V* left, const V* right) const {
    constexpr int kSums = kIsAlone ? kLanes<T> : kWidth;
    V sums[kSums];
    const Index length = size(), count = kIsAlone ? outputs : kWidth;
    HCAPS_UNROLL
    for (int capsule = 0; capsule < kSums; capsule++) {
      const Index first = capsule * (kIsAlone ? length : 1);
      sums[capsule] = V{};
      for (Index n = first; capsule < count && n < first + length; n += kWidth) {
        sums[capsule] += left[n] * right[n];
      }
    }
    if constexpr (kIsAlone) {
      return {sum_each(sums)};
    } else {
      return load_vector<PerCapsule>(sums);
    }
  }

  Window window(const Tensor& tensor) const {
    const Index pitch = problem.outputs * problem.out_dim;
    return {tensor, first_sample * pitch + first_output * problem.out_dim, pitch, samples(), problem.out_dim};
  }

  void read(T* values, const Tensor& source) const {
    const Window rows = window(source);
    if constexpr (!kIsAlone) {
      return read_tile(values, kWidth, rows);
    }
    for (Index j = 0, count = outputs, pitch = size() * kLanes<T>; j < count; j++, values += pitch) {
      copy_padded(values, widened(rows.tensor, rows.offset + j * rows.columns, rows.columns, values),
                  rows.columns);
    }
  }

  void write(const Tensor& target, const T* values) const {
    const Window rows = window(target);
    if constexpr (!kIsAlone) {
      return write_tile(rows, values, kWidth);
    }
    for (Index j = 0, count = outputs, pitch = size() * kLanes<T>; j < count; j++, values += pitch) {
      write_row(rows.tensor, rows.offset + j * rows.columns, values, rows.columns);
    }
  }

  void add_bias(V* values) const {
    const Index dim = problem.out_dim;
    for (Index row = first_output * dim; row < (first_output + outputs) * dim; row += dim) {
      for (Index n = 0; n < size(); n++, values++) {
        if constexpr (kIsAlone) {
          const Index e = n * kLanes<T>, count = smaller(kLanes<T>, dim - e);
          T spare[kLanes<T>];
          *values += load_first(widened(problem.bias, row + e, count, spare), count);
        } else {
          *values += load<T>(problem.bias, row + n / kWidth);
        }
      }
    }
  }

  void clear_masked(T* values) const {
    const Index length = size() * kLanes<T>;
    for (Index j = 0; problem.output_mask && j < outputs; j++) {
      for (Index b = 0; b < samples(); b++) {
        for (Index n = b; n < length && !problem.has_output(first_sample + b, first_output + j);
             n += Samples) {
          values[j * length + n] = 0;
        }
      }
    }
  }
};

}  // namespace hcaps::cpu::HCAPS_ISA
