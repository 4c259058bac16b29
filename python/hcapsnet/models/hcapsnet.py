"""H-CapsNet (Noor and Robles-Kelly): a shared encoder, and a capsule branch for each level of a hierarchy."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from hcapsnet.data import ImageShape
from hcapsnet.hierarchy import Hierarchy
from hcapsnet.models import hcapsnet_presets, losses
from hcapsnet.models.backbone import Backbone
from hcapsnet.models.base import Model, Output, PresetFactory, Target, for_each_level
from hcapsnet.models.convolutions import StackBuilder, halvings, keras_initialise, scale_width
from hcapsnet.models.cross_entropy import HierarchicalCrossEntropy
from hcapsnet.models.decoders import ConvolutionalDecoder, DenseDecoder, FusedDecoder
from hcapsnet.models.hcapsnet_presets import Architecture
from hcapsnet_ext import MarginLoss, PrimaryCapsules, RoutingCapsules

PRIMARY_DIM = 8
CLASS_DIM = 16
# Under cross-entropy a class's odds are this power of its capsule's length, after or before the squash.
_LENGTH_POWER = 7
_UNSQUASHED_POWER = 4
_LINEAR_RATE = 0.3  # a factor on the rate, which is set for routing weights


def capsule_lengths(capsules: Tensor) -> Tensor:
    return (capsules.float().square().sum(-1) + 1e-7).sqrt()


def _log_odds(lengths: Tensor, options: Architecture) -> Tensor:
    if options.odds == "squashed":
        return _LENGTH_POWER * lengths.log()
    squared = lengths / (1 - lengths).clamp_min(1e-4)  # rounding can bring a length to 1
    return _UNSQUASHED_POWER / 2 * squared.log()


class Branch(nn.Module):
    """One level: a feature extractor, primary capsules, and routing to a capsule for each class."""

    pool: Callable[[Tensor], Tensor] | None = None

    def __init__(
        self, layout: str, shape: ImageShape, classes: int, options: Architecture, backend: str
    ) -> None:
        super().__init__()
        self.extractor, shape = _extractor(layout, shape, options)
        if options.primary_capsules == "convolutional":
            channels = scale_width(shape[0], 1.0)
            self.extractor.append(nn.Conv2d(shape[0], channels, 3, padding=1))
            keras_initialise(self.extractor[-1])
            shape = (channels, shape[1], shape[2])
        if options.head == "pooled":
            self.pool, shape = _pool(options), (shape[0], 1, 1)
        self.feature_shape = shape
        self.primary = PrimaryCapsules(PRIMARY_DIM, backend=backend)
        inputs = math.ceil(math.prod(shape) / PRIMARY_DIM)
        self.routing = RoutingCapsules(
            inputs,
            PRIMARY_DIM,
            classes,
            CLASS_DIM,
            options.iterations,
            bias=options.routing_bias,
            init_std=options.init_std,
            backend=backend,
        )
        if self.routing.bias is not None:
            # All classes start half long, so that the random votes' noise does not reach a backbone.
            nn.init.constant_(self.routing.bias, CLASS_DIM**-0.5)

    def forward(self, features: Tensor) -> Tensor:
        return self.routing(self._primary_capsules(features))

    def coupling_map(self, features: Tensor) -> Tensor:
        _, coupling = self.routing(self._primary_capsules(features), return_coupling=True)
        # Each number of the feature map takes its capsule's couplings; capsules may straddle pixels.
        channels, height, width = self.feature_shape
        spread = coupling.repeat_interleave(PRIMARY_DIM, dim=1)[:, : channels * height * width]
        return spread.unflatten(1, (height, width, channels)).mean(3).permute(0, 3, 1, 2)

    def _primary_capsules(self, features: Tensor) -> Tensor:
        features = self.extractor(features)
        if self.pool:
            features = self.pool(features)
        missing = -math.prod(self.feature_shape) % PRIMARY_DIM
        if missing:  # raw pixels need not fill their last capsule
            features = functional.pad(features.permute(0, 2, 3, 1).flatten(1), (0, missing))[..., None, None]
        capsules = self.primary(features)
        if self.pool:
            # Couplings start at 1 / classes. This makes one deviation and one rate suit every level.
            inputs, classes = self.routing.weight.shape[:2]
            return capsules * (classes / math.sqrt(inputs * CLASS_DIM))
        return capsules


class LinearBranch(nn.Module):
    """A level's probabilities from one linear layer on the pooled features, to compare routing with."""

    def __init__(
        self, layout: str, shape: ImageShape, classes: int, options: Architecture, backend: str
    ) -> None:
        super().__init__()
        self.extractor, shape = _extractor(layout, shape, options)
        self.pool = _pool(options)
        self.linear = nn.Linear(shape[0], classes)

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(self.pool(self.extractor(features)).flatten(1)).float().softmax(1)


def _extractor(layout: str, shape: ImageShape, options: Architecture) -> tuple[nn.Sequential, ImageShape]:
    return StackBuilder(options.width, options.batch_norm_momentum, options.pad_branches).build(layout, shape)


def _pool(options: Architecture) -> Callable[[Tensor], Tensor]:
    """Backbones were trained under a mean. From scratch, the maximum learns faster."""
    return partial(torch.mean if options.backbone else torch.amax, dim=(2, 3), keepdim=True)


class ParentTable(nn.Module):
    """The parents of one level's classes, as `losses.consistency_loss` takes them."""

    indices: Tensor

    def __init__(self, hierarchy: Hierarchy, level: int) -> None:
        super().__init__()
        with torch.device("cpu"):  # real values, also while a model is outlined on the meta device
            parents = [row.nonzero()[:, 0].tolist() for row in hierarchy.parents(level)]
        most = max(map(len, parents))
        table = torch.tensor([(row * most)[:most] for row in parents])
        self.register_buffer("indices", table, persistent=False)


class HCapsNet(Model):
    """`model(images).scores` holds each level's scores [B, K] for standardised images.

    Under the margin loss they are the capsules' lengths, and under cross-entropy shares that sum to 1.

    Without `architecture` it is the published network for `image_shape` (channels, height, width).
    """

    architecture_class = Architecture
    presets: ClassVar[Mapping[str, PresetFactory]] = {
        "quick": hcapsnet_presets.quick,
        "paper": hcapsnet_presets.paper,
        "fast": hcapsnet_presets.fast,
        "efficient": hcapsnet_presets.efficient,
        "fine-tune": hcapsnet_presets.fine_tune,
    }
    architecture: Architecture

    def __init__(
        self,
        hierarchy: Hierarchy,
        image_shape: ImageShape,
        architecture: Architecture | None = None,
        backend: str = "auto",
    ) -> None:
        image_shape = (image_shape[0], image_shape[1], image_shape[2])
        published = hcapsnet_presets.paper(image_shape, train_images=0).architecture
        super().__init__(hierarchy, image_shape, architecture or published, backend)
        options, sizes = self.architecture, hierarchy.sizes
        self.encoder, shape = self._build_encoder()
        self.branches = nn.ModuleList(
            (LinearBranch if options.head == "linear" else Branch)(layout, shape, classes, options, backend)
            for layout, classes in zip(
                for_each_level(options.branches or [""], len(sizes)), sizes, strict=True
            )
        )
        self.decoder = self._build_decoder() if options.reconstruction_weight else None
        self.margin_loss = MarginLoss(reduction="none")
        if options.loss == "cross_entropy":
            self.cross_entropy = HierarchicalCrossEntropy(hierarchy)
        self.parents = nn.ModuleList(ParentTable(hierarchy, level) for level in range(1, len(sizes)))
        self.prior = losses.level_prior(sizes, options.level_prior)
        self.level_weights.copy_(torch.tensor(self.prior))
        if options.level_weights == "fixed":
            self.level_weights *= 1 - options.reconstruction_weight

    @classmethod
    def default_recipe(cls, device: torch.device) -> str:
        return "efficient" if device.type == "cpu" else "fast"

    def _build_encoder(self) -> tuple[nn.Module, ImageShape]:
        options = self.architecture
        if options.backbone:
            learns = options.backbone_rate > 0
            updates = learns and options.backbone_statistics == "updated"
            backbone = Backbone(options.backbone, self.image_shape, updates, options.backbone_stages)
            return backbone.requires_grad_(learns), backbone.output_shape
        # Strided convolutions shrink large images first, so the capsule count stops growing with them.
        stem = "C32s2 " * halvings(self.image_shape, options.max_side)
        builder = StackBuilder(options.width, options.batch_norm_momentum, options.pad_encoder)
        return builder.build(stem + options.encoder, self.image_shape)

    def _build_decoder(self) -> FusedDecoder:
        options, (channels, height, width) = self.architecture, self.image_shape
        factor = 2 ** halvings(self.image_shape, options.max_side)
        shape = (channels, math.ceil(height / factor), math.ceil(width / factor))
        units = [math.ceil(count * options.width) for count in options.decoder_units]
        decoders = [
            DenseDecoder(classes * CLASS_DIM, units, shape)
            if options.decoder == "dense"
            else ConvolutionalDecoder(classes * CLASS_DIM, scale_width(32, options.width), shape)
            for classes in self.hierarchy.sizes
        ]
        return FusedDecoder(decoders, channels, options.fusion_start == "average")

    def _encode(self, images: Tensor) -> Tensor:
        return self.encoder(self.to_unit_range(images) if self.architecture.backbone else images)

    def forward(self, images: Tensor, targets: Sequence[Target] | None = None) -> Output:
        features = self._encode(images)
        if self.architecture.overlap_levels and features.is_cuda and not torch.compiler.is_compiling():
            capsules = _on_side_streams(list(self.branches), features)
        else:
            capsules = [branch(features) for branch in self.branches]
        if self.architecture.head == "linear":
            return Output(capsules)
        scores = [capsule_lengths(level) for level in capsules]
        if self.architecture.loss == "cross_entropy":  # which leaves the lengths' common scale free
            scores = [_log_odds(lengths, self.architecture).softmax(1) for lengths in scores]
        return Output(scores, capsules)

    def loss(self, output: Output, images: Tensor, targets: Sequence[Target]) -> Tensor:
        options, scores = self.architecture, output.scores
        if options.loss == "cross_entropy":
            loss = self.cross_entropy(scores, targets, self.level_weights)
        else:
            margins = [t.mean(self.margin_loss(s, t.classes)) for s, t in zip(scores, targets, strict=True)]
            loss = (self.level_weights * torch.stack(margins)).sum()
        if self.decoder is not None:
            drawn = self.decoder(output.capsules, [target.classes for target in targets]).float()
            if drawn.shape != images.shape:
                images = functional.adaptive_avg_pool2d(images, (drawn.shape[2], drawn.shape[3]))
            pixels = math.prod(drawn.shape[1:]) if options.reconstruction_error == "sum" else 1
            loss = loss + options.reconstruction_weight * pixels * functional.mse_loss(drawn, images)
        if options.consistency_weight:
            for above, below, parents in zip(scores[:-1], scores[1:], self.parents, strict=True):
                excess = losses.consistency_loss(below, above, parents.get_buffer("indices"))
                loss = loss + options.consistency_weight * excess
        return loss

    def start_run(self, labels: Tensor) -> None:
        if isinstance(self.encoder, Backbone):
            self.encoder.load_pretrained()

    def end_epoch(self, accuracy: Sequence[float | None]) -> None:
        if self.architecture.level_weights == "dynamic":
            total = 1 - self.architecture.reconstruction_weight
            weights = losses.dynamic_level_weights(self.prior, accuracy, self.level_weights.tolist(), total)
            self.level_weights.copy_(torch.tensor(weights))

    def learning_rate_factor(self, parameter_name: str) -> float:
        if ".linear." in parameter_name and parameter_name.startswith("branches."):
            return _LINEAR_RATE
        pretrained = self.architecture.backbone and parameter_name.startswith("encoder.")
        return self.architecture.backbone_rate if pretrained else 1.0

    def reconstruct(self, capsules: Sequence[Tensor], masks: Sequence[Tensor]) -> Tensor | None:
        if self.decoder is None:
            return None
        drawn = functional.interpolate(self.decoder(capsules, masks), self.image_shape[1:], mode="bilinear")
        return self.to_unit_range(drawn).clamp(0, 1)

    def coupling_maps(self, images: Tensor) -> list[Tensor]:
        features = self._encode(images)
        return [branch.coupling_map(features) for branch in self.branches if isinstance(branch, Branch)]


def _on_side_streams(branches: Sequence[nn.Module], features: Tensor) -> list[Tensor]:
    """Run the branches side by side. Autograd runs each one's backward pass on the same stream."""
    main = torch.cuda.current_stream(features.device)
    streams = [torch.cuda.Stream(features.device) for _ in branches]
    outputs = []
    for branch, stream in zip(branches, streams, strict=True):
        stream.wait_stream(main)
        features.record_stream(stream)
        with torch.cuda.stream(stream):
            outputs.append(branch(features))
    for output, stream in zip(outputs, streams, strict=True):
        main.wait_stream(stream)
        output.record_stream(main)
    return outputs
