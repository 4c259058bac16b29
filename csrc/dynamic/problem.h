// One call of the routing, forward or backward: its sizes, options and tensors.
#pragma once

#include <cstddef>

#include "common/memory.h"
#include "common/shapes.h"
#include "squash/activation.h"

namespace hcaps {

// Where the votes come from. kDense has its own kernels; in the other, "direct", forms each sample is routed
// on its own, and W, if there is one, stays outside the sum over inputs.
enum class Form {
  kDense,           // u [B, I, D], weight [I, J, E, D]
  kOutputMatrices,  // u [B, I, D], weight [J, E, D]
  kOneMatrix,       // u [B, I, D], weight [E, D]
  kVotes,           // u [B, I, J, E], no weight
};

struct Problem {
  Form form = Form::kDense;
  Index batch = 0, inputs = 0, outputs = 0;
  int in_dim = 0, out_dim = 0, iterations = 0;

  Activation activation;  // of the last iteration
  bool over_inputs = false, mask_after_softmax = false, detach = false, leaky = false;
  bool accumulate = true;  // else the logits are the prior and the last agreement alone
  // On the CPU only, in kDense, with no prior and no returned coupling: all samples share their logits.
  bool batch_mean = false;
  bool returns_coupling = false, allow_tf32 = false;
  Dtype precision = Dtype::kFloat32;  // with a half type, a GPU may round the products' operands to it

  int plan = 0;  // on a GPU; 0 takes the default

  Tensor u, weight;
  Tensor bias;    // [J, E]
  Tensor logits;  // [B, I, J] by the strides below, which may be zero
  Index logits_sample_stride = 0, logits_input_stride = 0, logits_output_stride = 0;
  Tensor input_mask, output_mask;  // bytes, [B, I] and [B, J]

  // What the forward pass leaves for the backward pass; none for inference.
  Tensor state;
  std::size_t state_bytes = 0;
  bool keeps_every_iteration = false;  // else the state has the last one alone

  Tensor v;         // [B, J, E]
  Tensor coupling;  // [B, I, J]

  // A problem with grad_v is a backward pass. Gradients that nobody wants are none.
  Tensor grad_v, grad_coupling;
  Tensor grad_u;
  Tensor grad_weight;  // on a GPU, in kDense only
  // Sums over the batch are left to the caller. All four have the type of the arithmetic.
  Tensor grad_bias;    // [B, J, E]
  Tensor grad_logits;  // [B, I, J]
  // Direct forms on a GPU: grad_weight sums the outer products of [B, terms, J, E] and [B, terms, J, D].
  Tensor weight_left, weight_right;

  HCAPS_INLINE bool is_backward() const { return bool(grad_v); }
  HCAPS_INLINE int last() const { return iterations - 1; }
  HCAPS_INLINE bool has_prior() const { return logits || input_mask || output_mask; }
  HCAPS_INLINE bool masks_late() const { return input_mask && mask_after_softmax; }
  HCAPS_INLINE Index weight_count() const { return inputs * outputs * out_dim * in_dim; }  // of kDense
  HCAPS_INLINE Index softmax_length() const { return over_inputs ? inputs : outputs; }

  // With detached votes, only the bias and the initial logits have gradients from earlier iterations.
  HCAPS_INLINE bool sweeps_backward() const { return !detach || grad_bias || grad_logits; }

  // A uniform coupling is one number, and has no plane.
  HCAPS_INLINE bool is_uniform(int iteration) const {
    return iteration == 0 && !has_prior() && !(returns_coupling && iterations == 1);
  }
  template <class T>
  HCAPS_INLINE T uniform_coupling() const {
    return T(1) / T(softmax_length() + leaky);
  }
  HCAPS_INLINE bool keeps_plane(int iteration) const {
    return keeps_every_iteration || (iteration == last() && (state || coupling));
  }

  HCAPS_INLINE Activation activation_at(int iteration) const {
    Activation chosen = activation;
    if (iteration < last() && chosen.kind == ActivationKind::kIdentity) {
      chosen.kind = ActivationKind::kSquash;
    }
    return chosen;
  }

  HCAPS_INLINE bool has_input(Index sample, Index input) const {
    return !input_mask || static_cast<const unsigned char*>(input_mask.data)[sample * inputs + input];
  }
  HCAPS_INLINE bool has_output(Index sample, Index output) const {
    return !output_mask || static_cast<const unsigned char*>(output_mask.data)[sample * outputs + output];
  }
  // False for padding that must be read as zeros, whatever it holds.
  HCAPS_INLINE bool reads_input(Index sample, Index input) const {
    return mask_after_softmax || has_input(sample, input);
  }
  HCAPS_INLINE bool reads_vote(Index sample, Index input, Index output) const {
    return reads_input(sample, input) && has_output(sample, output);
  }
};

}  // namespace hcaps
