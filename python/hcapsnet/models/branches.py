"""H-CapsNet's heads. Each is the branch of one level, from the shared features to the level's classes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import hcapsnet_ext as ext
from hcapsnet.models.base import Shape
from hcapsnet.models.convolutions import StackBuilder, keras_initialise, scale_width
from hcapsnet.models.hcapsnet_presets import ONE_STEP_ROUTINGS, Architecture
from hcapsnet_ext.reference.em import annealing

PRIMARY_DIM = 8
CLASS_DIM = 16
# Under cross-entropy a class's odds are this power of its capsule's length, after or before the squash.
_LENGTH_POWER = 7
_UNSQUASHED_POWER = 4
_EM_EMPTY_LOGIT, _EM_INPUT_REWARD = -3.0, 5.0


def _em_capsules(inputs: int, *sizes: int, **options: Any) -> nn.Module:
    """An activation's logit sums a cost over the inputs, so the temperature grows with their number."""
    layer = ext.EMCapsules(
        inputs, *sizes, matrix_pose=False, variant="hahn", inverse_temperature=1 / inputs, **options
    )
    # At that temperature training hardly moves beta_a. From 0, a class that wins no input would stay
    # half active, far above the margin. So classes start switched off, and inputs count in their favour.
    last_inverse_temperature = layer.inverse_temperature * annealing(layer.variant, layer.iterations - 1)
    with torch.no_grad():
        layer.beta_a.fill_(_EM_EMPTY_LOGIT / last_inverse_temperature)
        layer.beta_u.sub_(_EM_INPUT_REWARD)
    return layer


ROUTINGS: dict[str, Callable[..., Any]] = {
    "dynamic": ext.RoutingCapsules,
    "em": _em_capsules,
    "attention": ext.AttentionCapsules,
    "self": ext.SelfRoutingCapsules,
    "kmeans": ext.KMeansCapsules,
    "inverted": ext.InvertedCapsules,
}


def capsule_lengths(vectors: Tensor) -> Tensor:
    """float32 [...] from [..., D], with a gradient that is finite at zero."""
    return (vectors.float().square().sum(-1) + 1e-7).sqrt()


class Branch(nn.Module):
    """The paper's head: a feature extractor, primary capsules at every place, and a capsule for each class.

    It returns class capsules [B, K, CLASS_DIM], whose lengths lie between 0 and 1.
    """

    def __init__(self, layout: str, shape: Shape, classes: int, options: Architecture, backend: str) -> None:
        super().__init__()
        self.options = options
        self.extractor, shape = _extractor(layout, shape, options)
        if options.primary_capsules == "convolutional":
            channels = scale_width(shape[0], 1.0)
            self.extractor.append(keras_initialise(nn.Conv2d(shape[0], channels, 3, padding=1)))
            shape = (channels, shape[1], shape[2])
        self.feature_shape = self._pooled(torch.empty(1, *shape)).shape[1:]
        self.primary = ext.PrimaryCapsules(PRIMARY_DIM, backend=backend)
        inputs = math.ceil(math.prod(self.feature_shape) / PRIMARY_DIM)
        own = {} if options.routing in ONE_STEP_ROUTINGS else {"iterations": options.iterations}
        own |= {"bias": True} if options.routing_bias else {}
        self.routing = ROUTINGS[options.routing](
            inputs, PRIMARY_DIM, classes, CLASS_DIM, init_std=options.init_std, backend=backend, **own
        )
        if options.routing_bias:
            # All classes start half long, so that the random votes' noise does not reach a backbone.
            nn.init.constant_(self.routing.bias, CLASS_DIM**-0.5)
        # Inverted routing normalises its outputs, so its authors read each one's logit with a shared layer.
        self.readout = nn.Linear(CLASS_DIM, 1) if options.routing == "inverted" else None

    def forward(self, features: Tensor) -> Tensor:
        routed = self.routing(*self._routing_inputs(features))
        if self.readout is not None:
            routed = routed, self.readout(routed)[..., 0].float().sigmoid()
        if isinstance(routed, tuple):  # a pose and an activation, which becomes the pose's length
            return functional.normalize(routed[0].float(), dim=-1) * routed[1][..., None]
        return routed

    def scores(self, class_capsules: Tensor) -> Tensor:
        """[B, K]: the lengths under the margin loss, and shares that sum to 1 under cross-entropy."""
        lengths = capsule_lengths(class_capsules)
        if self.options.loss == "margin":
            return lengths
        if self.options.odds == "squashed":
            return (_LENGTH_POWER * lengths.log()).softmax(1)
        squared = lengths / (1 - lengths).clamp_min(1e-4)  # rounding can bring a length to 1
        return (_UNSQUASHED_POWER / 2 * squared.log()).softmax(1)

    def coupling_map(self, features: Tensor) -> Tensor:
        """[B, K, h, w]: the mean coupling of each place's primary capsules to each class."""
        coupling = self.routing(*self._routing_inputs(features), return_coupling=True)[-1]
        # Each number of the feature map takes its capsule's couplings; capsules may straddle pixels.
        channels, height, width = self.feature_shape
        spread = coupling.repeat_interleave(PRIMARY_DIM, dim=1)[:, : channels * height * width]
        return spread.unflatten(1, (height, width, channels)).mean(3).permute(0, 3, 1, 2)

    def _pooled(self, features: Tensor) -> Tensor:
        return features

    def _routing_inputs(self, features: Tensor) -> tuple[Tensor, ...]:
        """The primary capsules and, for a routing that takes activations, their lengths."""
        features = self._pooled(self.extractor(features))
        missing = -math.prod(self.feature_shape) % PRIMARY_DIM
        if missing:  # raw pixels need not fill their last capsule
            features = functional.pad(features.permute(0, 2, 3, 1).flatten(1), (0, missing))[..., None, None]
        primary = self.primary(features)
        return (primary, capsule_lengths(primary)) if self.routing.has_activations else (primary,)


class PooledBranch(Branch):
    """As `Branch`, but the features are pooled over the image before they become primary capsules."""

    def _pooled(self, features: Tensor) -> Tensor:
        return _pool(features, self.options)

    def _routing_inputs(self, features: Tensor) -> tuple[Tensor, ...]:
        primary, *activations = super()._routing_inputs(features)
        # Couplings start at 1 / classes. This makes one deviation and one rate suit every level.
        inputs, classes = self.routing.weight.shape[:2]
        return primary * (classes / math.sqrt(inputs * CLASS_DIM)), *activations


class LinearBranch(nn.Module):
    """One linear layer on the pooled features, to compare routing with. It returns logits [B, K]."""

    def __init__(self, layout: str, shape: Shape, classes: int, options: Architecture, backend: str) -> None:
        super().__init__()
        self.options = options
        self.extractor, shape = _extractor(layout, shape, options)
        self.linear = nn.Linear(shape[0], classes)

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(_pool(self.extractor(features), self.options).flatten(1))

    def scores(self, logits: Tensor) -> Tensor:
        """[B, K]: shares that sum to 1."""
        return logits.float().softmax(1)


def on_side_streams(branches: Sequence[nn.Module], features: Tensor) -> list[Tensor]:
    """Run the branches side by side on a GPU. Autograd runs each one's backward pass on the same stream."""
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


def _extractor(layout: str, shape: Shape, options: Architecture) -> tuple[nn.Sequential, Shape]:
    return StackBuilder(options.width, options.batch_norm_momentum, options.pad_branches).build(layout, shape)


def _pool(features: Tensor, options: Architecture) -> Tensor:
    """Backbones were trained under a mean. From scratch, the maximum learns faster."""
    return (torch.mean if options.backbone else torch.amax)(features, dim=(2, 3), keepdim=True)
