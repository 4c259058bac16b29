"""Every mistake raises an exception that names the argument."""

import math

import pytest
import torch
from torch import ones

from hcapsnet_ext import (
    AttentionCapsules,
    ConvCapsules,
    InvertedCapsules,
    KMeansCapsules,
    MarginLoss,
    PrimaryCapsules,
    RoutingCapsules,
    SelfRoutingCapsules,
    dynamic_routing,
    route_votes,
    squash,
)

U, WEIGHT, VOTES = ones(2, 5, 3), ones(5, 4, 6, 3), ones(2, 5, 4, 6)
MAP = ones(1, 2, 4, 4, 3)
BAD_OPTIONS = [
    ("bias", ones(6), ValueError),
    ("bias", ones(4, 6).double(), TypeError),
    ("bias", True, TypeError),
    ("logits", ones(4, 5), ValueError),
    ("logits", ones(1, 2, 5, 4), ValueError),
    ("logits", ones(5, 4, device="meta"), ValueError),
    ("logits", ones(5, 4).long(), TypeError),
    ("input_mask", ones(2, 5), TypeError),
    ("input_mask", ones(2, 1).bool(), ValueError),
    ("input_mask", ones(3, 5).bool(), ValueError),
    ("input_mask", ones(2, 5, device="meta").bool(), ValueError),
    ("output_mask", ones(2, 5).bool(), ValueError),
    ("output_mask", torch.tensor(True), ValueError),
    ("iterations", 0, ValueError),
    ("iterations", 2.0, TypeError),
    ("iterations", True, TypeError),
    ("softmax_over", "output", ValueError),
    ("activation", "relu", ValueError),
    ("backend", "cuda", ValueError),
    ("squash_k", -1, ValueError),
    ("eps", math.nan, ValueError),
    ("eps", "1e-7", TypeError),
    ("detach", "no", ValueError),
    ("leaky", None, TypeError),
    ("mask_after_softmax", ones(2, 5).bool(), TypeError),
    ("return_coupling", 2, TypeError),
]
BAD_OPERANDS = [
    ("u", U.tolist(), TypeError),
    ("u", U.long(), TypeError),
    ("u", U.to_sparse(), TypeError),
    ("u", ones(3), ValueError),
    ("u", ones(2, 0, 3), ValueError),
    ("weight", ones(4, 6, 3), ValueError),
    ("weight", ones(4, 5, 6, 3), ValueError),
    ("weight", ones(5, 4, 3, 6), ValueError),
    ("weight", ones(5, 0, 6, 3), ValueError),
    ("weight", WEIGHT.half(), TypeError),
    ("weight", WEIGHT.to("meta"), ValueError),
]


@pytest.mark.parametrize(("name", "value", "error"), BAD_OPERANDS + BAD_OPTIONS)
def test_dynamic_routing(name, value, error):
    with pytest.raises(error, match=rf"^{name} "):
        dynamic_routing(**{"u": U, "weight": WEIGHT, name: value})


@pytest.mark.parametrize(("name", "value", "error"), [("votes", ones(4, 6), ValueError), *BAD_OPTIONS])
def test_route_votes(name, value, error):
    with pytest.raises(error, match=rf"^{name} "):
        route_votes(**{"votes": VOTES, name: value})


@pytest.mark.parametrize(
    ("name", "value"), [("s", U.long()), ("dim", 3), ("dim", 1.0), ("activation", None), ("eps", -1)]
)
def test_squash(name, value):
    with pytest.raises((TypeError, ValueError), match=rf"^{name} "):
        squash(**{"s": U, name: value})


def test_mixed_precision_that_is_allowed():
    assert dynamic_routing(U.half(), WEIGHT, bias=ones(4, 6)).dtype == torch.float16
    with torch.autocast("cpu", torch.bfloat16):
        assert dynamic_routing(U, WEIGHT.half()).dtype == torch.bfloat16
        assert dynamic_routing(U.double(), WEIGHT.double()).dtype == torch.float64
        with pytest.raises(TypeError, match=r"^weight "):
            dynamic_routing(U, WEIGHT.double())


def convert(old, **keys):
    return RoutingCapsules(5, 3, 4, 6).convert_state_dict(old, "caps", "J E D", **keys)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: RoutingCapsules(None, 3, 4, 6), "in_capsules is needed"),
        (lambda: RoutingCapsules(5, 3, None, 6, share_weights="both", bias=True), "out_capsules is needed"),
        (lambda: RoutingCapsules(5, 3, 4, 0), "out_dim"),
        (lambda: RoutingCapsules(5, 3, 4, 6, share_weights=True), "share_weights"),
        (lambda: RoutingCapsules(5, 3, 4, 6, softmax_over="j"), "softmax_over"),
        (lambda: RoutingCapsules(5, 3, 4, 6, init_std=-1), "init_std"),
        (lambda: RoutingCapsules(4, 3, 4, 6, share_weights="inputs")(U), r"u must have shape \[..., 4, 3\]"),
        (lambda: RoutingCapsules(5, 3, 4, 6, share_weights="both")(U), "pass logits"),
        (lambda: RoutingCapsules(5, 3, 4, 6, share_weights="both")(U, logits=ones(3)), "logits must end"),
        (lambda: RoutingCapsules(5, 3, 4, 6, learn_logits=True)(U, logits=ones(3)), "logits must broadcast"),
        (lambda: RoutingCapsules.from_weight(WEIGHT, "I J E X"), "layout must"),
        (lambda: RoutingCapsules.from_weight(WEIGHT, "I I E D"), "layout must"),
        (lambda: RoutingCapsules.from_weight(WEIGHT, "I (J E D"), "layout must"),
        (lambda: RoutingCapsules.from_weight(WEIGHT, "J E D"), "has 3 axes"),
        (lambda: RoutingCapsules.from_weight(WEIGHT, "1 J E D"), "axis 0 .* size 1"),
        (lambda: RoutingCapsules.from_weight(WEIGHT, "I J E D", E=5), "axis 2 .* size 5"),
        (lambda: RoutingCapsules.from_weight(WEIGHT, "I J E D", J=4, out_capsules=5), "same size"),
        (lambda: RoutingCapsules.from_weight(WEIGHT, "I J E D", bias=ones(6, 4)), "bias must have shape"),
        (lambda: RoutingCapsules.from_weight(ones(5, 3, 24), "I D (J E)"), "J=..."),
        (lambda: RoutingCapsules.from_weight(ones(5, 3, 24), "I D (J E)", J=5), "multiple of 5"),
        (lambda: convert({"W": WEIGHT}), "key for each"),
        (lambda: convert({"W": WEIGHT}, weight="w"), "not in the checkpoint"),
        (lambda: convert({"W": WEIGHT[0]}, weight="W"), "gives weight of shape"),
        (lambda: PrimaryCapsules(8, kernel_size=9), "in_channels, capsule_types and kernel_size"),
        (lambda: PrimaryCapsules(8, order="nhwc"), "order"),
        (lambda: PrimaryCapsules(8)(U[0]), "features must have shape"),
        (lambda: PrimaryCapsules(8, in_channels=5, capsule_types=1, kernel_size=1)(U), r"like \(3,\)"),
        (lambda: PrimaryCapsules(8, order="flat", flatten=False), "mixes positions"),
        (lambda: PrimaryCapsules(8)(VOTES[:, :, :1]), "do not divide"),
        (lambda: ConvCapsules(2, 3, 4, 5, (3, 3, 3, 3)), "kernel_size"),
        (lambda: ConvCapsules(2, 3, 4, 5, (3,), (1, 1)), "stride must be"),
        (lambda: ConvCapsules(2, 3, 4, 5, 3)(U), "flatten=False"),
        (lambda: ConvCapsules(2, 3, 4, 5, 3, stride=2, padding="same"), "needs stride 1"),
        (lambda: ConvCapsules(2, 3, 4, 5, 3)(VOTES), r"capsules must have shape.* like \(3,\)"),
        (lambda: ConvCapsules(2, 3, 4, 5, 3)(ones(1, 2, 2, 5, 3)), "too small"),
        (lambda: ConvCapsules(2, 3, 4, 5, 1)(MAP, MAP[..., 0]), "takes none"),
        (
            lambda: ConvCapsules(2, 3, 4, 5, 1, routing=SelfRoutingCapsules)(MAP),
            "activations must be a tensor",
        ),
        (lambda: ConvCapsules(2, 3, 4, 5, 1, routing=SelfRoutingCapsules)(MAP, MAP), "activations must have"),
        (lambda: ConvCapsules(2, 3, 4, 5, 1, routing="kmeans"), "routing must be a layer"),
        (lambda: ConvCapsules(2, 3, 4, 5, 3, routing=KMeansCapsules(2, 3, 4, 5)), r"sizes \(18, 3, 4, 5\)"),
        (
            lambda: ConvCapsules(2, 3, 4, 5, 1, routing=KMeansCapsules(2, 3, 4, 5), squash=False),
            "take squash",
        ),
        (lambda: KMeansCapsules(None, 3, 4, 6), "in_capsules is needed"),
        (lambda: KMeansCapsules(5, 3, 4, None), "out_dim"),
        (lambda: KMeansCapsules(5, 3, 4, 6, share_weights="both"), "share_weights"),
        (lambda: KMeansCapsules(5, 3, 4, 6, similarity="l2"), "similarity"),
        (lambda: KMeansCapsules(5, 3, 4, 6)(U, ones(2, 4).bool()), "input_mask must have shape"),
        (lambda: KMeansCapsules(5, 3, 4, 6)(U, return_coupling="yes"), "return_coupling"),
        (lambda: KMeansCapsules.from_weight(None, "I J E D"), "tensor must be a tensor"),
        (lambda: AttentionCapsules(None, 3, 4, 6, share_weights="inputs"), "in_capsules is needed"),
        (lambda: AttentionCapsules.from_weight(WEIGHT, "I J E D"), "bias is needed"),
        (
            lambda: AttentionCapsules.from_weight(WEIGHT, "I J E D", bias=ones(4, 5, 1)),
            "bias must have shape",
        ),
        (lambda: AttentionCapsules.from_weight(WEIGHT, "I J E D", bias=(ones(5, 4), "J E")), "name I and J"),
        (lambda: SelfRoutingCapsules(5, 3, 4, 6)(U, ones(5), ones(5).bool()), "a must have shape"),
        (lambda: InvertedCapsules(5, 3, 4, 1), "out_dim must give"),
        (lambda: InvertedCapsules(5, 4, 4, 9, matrix_pose=True), "matrix_pose needs"),
        (lambda: MarginLoss(weight=[1.0, 2.0]), "weight must be a tensor"),
        (lambda: MarginLoss(weight=ones(4))(U, ones(2).long()), "weight must have shape"),
        (lambda: MarginLoss(ignore_index=None), "ignore_index"),
        (lambda: MarginLoss(reduction="avg"), "reduction"),
        (lambda: MarginLoss()(VOTES, ones(2).long()), "input must have shape"),
        (lambda: MarginLoss()(U, ones(2, 1)), "target must have shape"),
        (lambda: MarginLoss()(U, ones(2)), "integer class indices"),
    ],
)
def test_layers(mistake, message):
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        mistake()
