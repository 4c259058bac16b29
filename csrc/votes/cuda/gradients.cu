// Cuts the gradients into blocks and launches.
#include "votes/cuda/gradients.cuh"
#include "votes/cuda/products.h"

namespace hcaps::cuda {
namespace {

GradientStage stage_for(const DensePlan& plan, int terms) {
  GradientStage stage;
  with_math(plan.arithmetic, [&](auto math) {
    using Math = decltype(math);
    constexpr int kReal = sizeof(typename Math::Real);
    stage = {plan.gradient_warps() / 2 * Math::kGradientInputs, terms};
    stage.term_bytes = (GradientStage::kCapsules + stage.inputs * kTile) * kReal;
    stage.right_offset = GradientStage::kCapsules * kReal + terms * stage.term_bytes;
    stage.bytes = stage.right_offset + stage.inputs * Math::At::kRightSize * sizeof(typename Math::Element);
  });
  return stage;
}

}  // namespace

VoteGradients::VoteGradients(const DenseContext& context, int terms, PaddedTensor grad_u,
                             PaddedTensor grad_weight)
    : context_(context) {
  const DenseShape& shape = context.shape;
  int most_terms = kMostTerms;
  while (2 * stage_for(context.plan, most_terms).bytes > context.device.shared_per_block) {
    most_terms--;
  }
  launches_ = ceil_div(larger(terms, 1), most_terms);
  terms_a_launch_ = ceil_div(larger(terms, 1), launches_);
  input_blocks_ = ceil_div(shape.inputs, stage_for(context.plan, 1).inputs);

  const int half_tiles = ceil_div(shape.batch, kHalfTile);
  results_[0] = {grad_u, half_tiles, shape.columns};
  results_[1] = {grad_weight, shape.columns, half_tiles};
  // A block gets no more than an even share of all laps, or so many that its sums lose accuracy. Short pieces
  // share a block, up to half of that. Both results count, wanted or not, so that either has the same bits
  // alone.
  const Index pair_laps = ceil_div(half_tiles, 2) * shape.columns + ceil_div(shape.columns, 2) * half_tiles;
  const Index share = pair_laps * input_blocks_ * shape.steps /
                      (context.device.processors * 16 / context.plan.gradient_warps());
  for (Result& result : results_) {
    result.split_laps = ceil_div(result.laps, ceil_div(result.laps, clamp(share, 16, 256)));
    result.splits = ceil_div(result.laps, result.split_laps);
    const Index pairs = ceil_div(result.pieces, 2);
    result.block_pieces =
        2 * ceil_div(pairs, ceil_div(pairs, larger(1, smaller(ceil_div(share, 2), 32) / result.split_laps)));
  }
}

void VoteGradients::reserve(Arena& workspace) {
  for (Result& result : results_) {
    const PaddedTensor& target = result.target;
    const bool adds_up = result.splits > 1 || target.repeats > 1 ||
                         (launches_ > 1 && target.tensor.dtype != context_.plan.real());
    result.is_direct = !adds_up && !target.mask && target.width % 2 == 0 && is_aligned(target.tensor);
    if (target.tensor && !result.is_direct) {
      result.partial =
          workspace.take<char>(result.splits * target.padded_size() * element_bytes(context_.plan.real()));
    }
  }
}

void VoteGradients::run(Operands operands, const VoteGradient& gradient) const {
  const DenseShape& shape = context_.shape;
  const int element = element_bytes(context_.plan.element()),
            threads = context_.plan.gradient_warps() * kWarp;
  GradientArguments arguments{shape, operands, gradient.other};
  arguments.input_blocks = Divisor(input_blocks_);
  const auto block_laps = [](const Result& result) { return result.split_laps * result.block_pieces; };
  arguments.first_role = block_laps(results_[1]) > block_laps(results_[0]);  // short blocks fill the tail
  arguments.constant = gradient.constant;
  arguments.constant_capsules = gradient.capsules;
  Index blocks = 0;
  for (const bool of_weight : {false, true}) {
    const Result& result = results_[of_weight];
    const PaddedTensor& target = result.target;
    const Divisor piece_blocks(ceil_div(result.pieces, result.block_pieces));
    const Index count = target.tensor ? Index{piece_blocks} * shape.steps * input_blocks_ * result.splits : 0;
    blocks += count;
    GradientRole& role = arguments.roles[of_weight];
    role = {unsigned(count),     piece_blocks, result.pieces,
            result.block_pieces, result.laps,  result.split_laps};
    role.next_right = (of_weight ? shape.u_at(kHalfTile, 0) : shape.weight_at(0, 1)) * element;
    role.second_right =
        (of_weight ? shape.u_at(kHalfTile / 2, 0)
                   : shape.weight_at(stage_for(context_.plan, 1).inputs / (threads / kWarp), 0)) *
        element;
    role.result = result.is_direct ? target.tensor : Tensor{result.partial, context_.plan.real()};
    role.height = result.is_direct ? target.height : target.padded_height;
    role.width = result.is_direct ? target.width : target.padded_width;
    role.split_size = target.padded_size();
    role.input_size = of_weight ? Index{shape.outputs} * role.height * role.width : role.width;
    role.row_size = of_weight ? role.width : Index{shape.inputs} * role.width;
  }

  for (int index = 0; index < launches_; index++) {
    // The kernel takes at least one term, which is zeros where there is none.
    const int first = index * terms_a_launch_,
              count = smaller(terms_a_launch_, gradient.terms.size() - first);
    arguments.stage = stage_for(context_.plan, larger(count, 1));
    arguments.has_terms = count > 0;
    for (int term = 0; term < count; term++) {
      arguments.sources[0][term] = gradient.terms[first + term].capsules;
      arguments.sources[1][term] = gradient.terms[first + term].plane;
    }
    const auto start = [&](auto kernel) {
      launch<decltype(kernel)>(blocks, threads, 2 * arguments.stage.bytes, context_.queue, arguments);
    };
    if (gradient.other.u) {
      with_real(context_.plan.is_double(),
                [&](auto real) { start(GradientsKernel<Plain<decltype(real)>, 1, true>{}); });
    } else {
      with_math(context_.plan.arithmetic, [&](auto math) {
        using Math = decltype(math);
        // The usual numbers of terms have builds of their own, in the usual arithmetics.
        if constexpr (!std::is_same_v<Math, Plain<double>> && !std::is_same_v<Math, Half<Float16>>) {
          if (count == 2 || count == 4) {
            return count == 2 ? start(GradientsKernel<Math, 2>{}) : start(GradientsKernel<Math, 4>{});
          }
        }
        start(GradientsKernel<Math, 0>{});
      });
    }
    arguments.constant_capsules = nullptr;
    arguments.roles[0].accumulates = arguments.roles[1].accumulates = true;
  }

  for (const Result& result : results_) {
    if (result.target.tensor && !result.is_direct) {
      gather(result.partial, result.splits, result.target, context_.queue);
    }
  }
}

}  // namespace hcaps::cuda
