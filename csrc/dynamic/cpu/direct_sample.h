// One sample whose inputs lie in the lanes, a "block" of them in each vector, as in the direct forms. Its
// e is padded to whole vectors:
//   planes [block][j][lane]     capsules [j][e]
#pragma once

#include "dynamic/cpu/activate.h"
#include "platform/cpu/lookahead.h"

namespace hcaps::cpu::HCAPS_ISA {

template <class T>
struct DirectSample {
  using V = Vector<T>;

  const Problem& problem;
  const Index index;
  const Index out_dim;   // padded
  const Index length;    // of the inputs, without the padding at their end, which costs no work
  const Index blocks;    // that hold them
  const bool has_holes;  // masked inputs among them
  mutable Lookahead ahead;

  DirectSample(const Problem& problem, Index index)
      : problem(problem),
        index(index),
        out_dim(round_up(problem.out_dim, kLanes<T>)),
        length(length_of(problem, index)),
        blocks(ceil_div(length, kLanes<T>)),
        has_holes(problem.input_mask &&
                  memchr(static_cast<char*>(problem.input_mask.data) + index * problem.inputs, 0, length)) {}

  static Index length_of(const Problem& problem, Index index) {
    Index length = problem.inputs;
    while (length > 0 && !problem.reads_input(index, length - 1)) {
      length--;
    }
    return length;
  }
  static Index plane_size(const Problem& problem) {
    return round_up(problem.inputs, kLanes<T>) * problem.outputs;
  }
  static Index capsules_size(const Problem& problem) {
    return round_up(problem.out_dim, kLanes<T>) * problem.outputs;
  }
  Index block_size() const { return problem.outputs * kLanes<T>; }

  // This sample's part of one of History's buffers.
  template <class Pointer>
  Pointer in_plane(Pointer plane) const {
    return plane ? plane + index * plane_size(problem) : nullptr;
  }
  template <class Pointer>
  Pointer in_capsules(Pointer capsules) const {
    return capsules + index * capsules_size(problem);
  }
  Term<T> in_term(Term<T> term) const { return {in_plane(term.plane), in_capsules(term.capsules)}; }

  Index inputs_in(Index block) const { return smaller(kLanes<T>, length - block * kLanes<T>); }

  // A block's rows of a tensor [B, I, size].
  Window window(const Tensor& tensor, Index size, Index block) const {
    return {tensor, (index * problem.inputs + block * kLanes<T>)*size, size, inputs_in(block), size};
  }

  // Zeroes the rest of such a tensor.
  void clear_end(const Tensor& tensor, Index size) const {
    const Index bytes = size * element_bytes(tensor.dtype);
    memset(static_cast<char*>(tensor.data) + (index * problem.inputs + length) * bytes, 0,
           (problem.inputs - length) * bytes);
  }

  // Which lanes of a block hold inputs that the mask leaves, if it is to be heeded.
  auto present(Index block, bool heeds_mask) const {
    V flags = lane_numbers<T>() < T(inputs_in(block)) ? splat(T(1)) : V{};
    if (heeds_mask && has_holes) {
      for (Index lane = 0, count = inputs_in(block); lane < count; lane++) {
        if (!problem.has_input(index, block * kLanes<T> + lane)) {
          flags[lane] = 0;
        }
      }
    }
    return flags != 0;
  }

  // Puts `value` in the pairs that must not be read, in a block with `size` vectors for each output.
  void exclude(V* rows, Index block, Index size, T value) const {
    const auto is_read = present(block, !problem.mask_after_softmax);
    for (Index j = 0; j < problem.outputs; j++) {
      const auto stays = problem.has_output(index, j) ? is_read : decltype(is_read){};
      for (Index n = 0; n < size; n++, rows++) {
        *rows = stays ? *rows : splat(value);
      }
    }
  }

  // Over the inputs, the prior also takes the lanes past the last one out of the softmax.
  bool needs_prior() const { return problem.has_prior() || problem.over_inputs; }

  void read_prior(T* prior, Index block) const {
    const Problem& p = problem;
    if (p.logits) {
      const Index first = index * p.logits_sample_stride + block * kLanes<T> * p.logits_input_stride;
      const Index columns = p.logits_output_stride == 1 ? p.outputs : 1;
      for (Index j = 0; j < p.outputs; j += columns) {
        read_tile(
            prior + j * kLanes<T>, 1,
            {p.logits, first + j * p.logits_output_stride, p.logits_input_stride, inputs_in(block), columns});
      }
    } else {
      fill(prior, block_size());
    }
    exclude(vectors(prior), block, 1, minus_infinity<T>());
  }

  void mask_late(T* couplings, const T* probabilities, Index block) const {
    const auto stays = present(block, true);
    for (Index j = 0; j < problem.outputs; j++) {
      vectors(couplings)[j] = stays ? vectors(probabilities)[j] : V{};
    }
  }

  // The gradient of the returned coupling joins a block of the last agreement's.
  void add_grad_coupling(T* gradient, int r, Index block, T* spare) const {
    if (problem.grad_coupling && r == problem.last()) {
      read_tile(spare, 1, window(problem.grad_coupling, problem.outputs, block));
      for (Index j = 0; j < problem.outputs; j++) {
        vectors(gradient)[j] += vectors(spare)[j];
      }
    }
  }

  void write_coupling(const History<T>& history) const {
    write_plane(problem.coupling, in_plane(history.couplings(problem.last())));
  }

  // Iteration 0's plane is no term of the other gradients, so it can take the sum.
  void write_grad_logits(const History<T>& history) const {
    T* sum = in_plane(history.grad_logits(0));
    add_up(sum, blocks * block_size(), problem.iterations, problem.batch * plane_size(problem));
    write_plane(problem.grad_logits, sum);
  }

  void each_capsules(void (CapsuleSteps<T, 1>::*step)(int, T*) const, const History<T>& history, int r,
                     T* pending) const {
    for (Index j = 0; j < problem.outputs; j += kLanes<T>) {
      const Index count = smaller(kLanes<T>, problem.outputs - j);
      const Index offset = (index * problem.outputs + j) * out_dim;
      (CapsuleSteps<T, 1>{problem, history, index, j, count, offset}.*step)(r, pending + j * out_dim);
    }
  }

 private:
  void write_plane(const Tensor& target, const T* plane) const {
    for (Index block = 0; block < blocks; block++) {
      write_tile(window(target, problem.outputs, block), plane + block * block_size(), 1);
    }
    clear_end(target, problem.outputs);
  }
};

}  // namespace hcaps::cpu::HCAPS_ISA
