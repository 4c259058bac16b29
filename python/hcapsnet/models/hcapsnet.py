"""H-CapsNet (Noor and Robles-Kelly): a shared encoder, and a capsule branch for each level of a hierarchy.

The loss is Σ wₗ · (level l's margin loss) + λ · (the error of one image that all levels' decoders draw
together). After each epoch, wₗ is set in proportion to the level's prior times its training error.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from hcapsnet.hierarchy import Hierarchy
from hcapsnet.models import hcapsnet_presets as recipes
from hcapsnet.models.backbone import Backbone
from hcapsnet.models.base import Model, Output, Shape, Target, for_each_level
from hcapsnet.models.branches import CLASS_DIM, Branch, LinearBranch, PooledBranch, on_side_streams
from hcapsnet.models.convolutions import StackBuilder, stem
from hcapsnet.models.cross_entropy import HierarchicalCrossEntropy
from hcapsnet.models.decoders import fused_decoder, reconstruction_errors
from hcapsnet.models.losses import LevelMargins, ParentTable, dynamic_level_weights, level_prior

_HEADS = {"places": Branch, "pooled": PooledBranch, "linear": LinearBranch}
_LOSSES = {"margin": LevelMargins, "cross_entropy": HierarchicalCrossEntropy}
# Factors on the learning rate, which is set for the weights that make votes.
_RATES = {"linear.weight": 0.3, "linear.bias": 0.3, "routing.route_weight": 30.0}


class HCapsNet(Model):
    """Scores standardised images [B, C, H, W] at every level of a hierarchy.

    `model(images).scores` holds a tensor [B, K] for each level. Under the margin loss the scores are the
    class capsules' lengths, and under cross-entropy they are shares that sum to 1.

    Args:
        hierarchy: the classes.
        image_shape: channels, height and width.
        architecture: by default, the published network for that shape.
        backend: the routing's code: "auto", "native" or "reference".

    Example:
        >>> hierarchy = Hierarchy.from_rows(["group", "kind"], [["animal", "cat"], ["animal", "dog"]])
        >>> [tuple(level.shape) for level in HCapsNet(hierarchy, (1, 8, 8))(torch.zeros(4, 1, 8, 8)).scores]
        [(4, 1), (4, 2)]
    """

    architecture_class = recipes.Architecture
    presets = recipes.PRESETS
    defaults = staticmethod(recipes.defaults)
    architecture: recipes.Architecture

    def __init__(
        self,
        hierarchy: Hierarchy,
        image_shape: Shape,
        architecture: recipes.Architecture | None = None,
        backend: str = "auto",
    ) -> None:
        image_shape = (image_shape[0], image_shape[1], image_shape[2])
        super().__init__(hierarchy, image_shape, architecture or recipes.published(image_shape), backend)
        options, sizes = self.architecture, hierarchy.sizes

        self.encoder: nn.Module
        if options.backbone:
            self.encoder = Backbone(image_shape, options)
            shape = self.encoder.output_shape
        else:
            builder = StackBuilder(options.width, options.batch_norm_momentum, options.pad_encoder)
            self.encoder, shape = builder.build(
                stem(image_shape, options.max_side) + options.encoder, image_shape
            )

        levels = zip(for_each_level(options.branches or [""], len(sizes)), sizes, strict=True)
        branches = [
            _HEADS[options.head](layout, shape, classes, options, backend) for layout, classes in levels
        ]
        self.branches = cast(Sequence[Branch], nn.ModuleList(branches))
        features = [classes * CLASS_DIM for classes in sizes]
        self.decoder = (
            fused_decoder(features, image_shape, options) if options.reconstruction_weight else None
        )

        self.class_loss = _LOSSES[options.loss](hierarchy)
        self.parents = nn.ModuleList(ParentTable(hierarchy, level) for level in range(1, len(sizes)))
        self.prior = level_prior(sizes, options.level_prior)
        self.level_weights.copy_(torch.tensor(self.prior))
        if options.level_weights == "fixed":
            self.level_weights *= 1 - options.reconstruction_weight

    def forward(self, images: Tensor, targets: Sequence[Target] | None = None) -> Output:
        features = self._encode(images)
        if self.architecture.overlap_levels and features.is_cuda and not torch.compiler.is_compiling():
            outputs = on_side_streams(self.branches, features)
        else:
            outputs = [branch(features) for branch in self.branches]
        scores = [branch.scores(output) for branch, output in zip(self.branches, outputs, strict=True)]
        return Output(scores, [] if self.architecture.head == "linear" else outputs)

    def loss(self, output: Output, images: Tensor, targets: Sequence[Target]) -> Tensor:
        options, scores = self.architecture, output.scores
        loss = self.class_loss(scores, targets, self.level_weights)
        if self.decoder is not None:
            drawn = self.decoder(output.capsules, [target.classes for target in targets])
            errors = reconstruction_errors(drawn, images, options.reconstruction_error)
            loss = loss + options.reconstruction_weight * errors.mean()
        if options.consistency_weight:
            for excess, above, below in zip(self.parents, scores[:-1], scores[1:], strict=True):
                loss = loss + options.consistency_weight * excess(below, above)
        return loss

    def end_epoch(self, accuracy: Sequence[float | None]) -> None:
        if self.architecture.level_weights == "dynamic":
            total = 1 - self.architecture.reconstruction_weight
            weights = dynamic_level_weights(self.prior, accuracy, self.level_weights.tolist(), total)
            self.level_weights.copy_(torch.tensor(weights))

    def start_run(self, labels: Tensor) -> None:
        if isinstance(self.encoder, Backbone):
            self.encoder.load_pretrained()

    def learning_rate_factor(self, parameter_name: str) -> float:
        if parameter_name.startswith("encoder."):
            return self.architecture.backbone_rate if self.architecture.backbone else 1.0
        return _RATES.get(parameter_name.split(".", 2)[-1], 1.0)

    def reconstruct(self, capsules: Sequence[Tensor], masks: Sequence[Tensor]) -> Tensor | None:
        if self.decoder is None:
            return None
        drawn = functional.interpolate(self.decoder(capsules, masks), self.image_shape[1:], mode="bilinear")
        return self.to_unit_range(drawn).clamp(0, 1)

    def coupling_maps(self, images: Tensor) -> list[Tensor]:
        if self.architecture.head != "places" or self.architecture.routing == "em":  # EM returns no couplings
            return []
        features = self._encode(images)
        return [branch.coupling_map(features) for branch in self.branches]

    def _encode(self, images: Tensor) -> Tensor:
        return self.encoder(self.to_unit_range(images) if self.architecture.backbone else images)

    def __setstate__(self, state: dict[str, Any]) -> None:
        from hcapsnet.runs import upgrade

        super().__setstate__(state)
        upgrade.pickled_model(self)
