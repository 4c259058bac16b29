"""Routing for capsule networks."""

from hcapsnet_ext import reference
from hcapsnet_ext.accelerate import Squash, accelerate, compare
from hcapsnet_ext.diagnosis import build_info
from hcapsnet_ext.em import class_em_routing, conv_em_routing, em_routing
from hcapsnet_ext.functional import (
    agreement,
    dynamic_routing,
    route_votes,
    softmax_coupling,
    squared_vote_lengths,
    squash,
    vote_transform,
)
from hcapsnet_ext.layers import (
    AttentionCapsules,
    ClassEMCapsules,
    ConvCapsules,
    ConvEMCapsules,
    EMCapsules,
    InvertedCapsules,
    KMeansCapsules,
    MarginLoss,
    PrimaryCapsules,
    PrimaryMatrixCapsules,
    RoutingCapsules,
    RuleLayer,
    SelfRoutingCapsules,
    SpreadLoss,
)
from hcapsnet_ext.ops import first_use  # noqa: F401 (registers its cases)
from hcapsnet_ext.rules import attention_routing, inverted_routing, kmeans_routing, self_routing
from hcapsnet_ext.runtime.backend import SlowPathWarning, routing_path
from hcapsnet_ext.version import __version__ as __version__

__all__ = [
    "AttentionCapsules",
    "ClassEMCapsules",
    "ConvCapsules",
    "ConvEMCapsules",
    "EMCapsules",
    "InvertedCapsules",
    "KMeansCapsules",
    "MarginLoss",
    "PrimaryCapsules",
    "PrimaryMatrixCapsules",
    "RoutingCapsules",
    "RuleLayer",
    "SelfRoutingCapsules",
    "SlowPathWarning",
    "SpreadLoss",
    "Squash",
    "accelerate",
    "agreement",
    "attention_routing",
    "build_info",
    "class_em_routing",
    "compare",
    "conv_em_routing",
    "dynamic_routing",
    "em_routing",
    "inverted_routing",
    "kmeans_routing",
    "reference",
    "route_votes",
    "routing_path",
    "self_routing",
    "softmax_coupling",
    "squared_vote_lengths",
    "squash",
    "vote_transform",
]
