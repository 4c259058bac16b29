"""The `torch.nn` modules."""

from hcapsnet_ext.layers.conv import ConvCapsules
from hcapsnet_ext.layers.em import ClassEMCapsules, ConvEMCapsules, EMCapsules
from hcapsnet_ext.layers.initialisation import INPUT_LENGTH
from hcapsnet_ext.layers.margin_loss import MarginLoss
from hcapsnet_ext.layers.primary import PrimaryCapsules, PrimaryMatrixCapsules
from hcapsnet_ext.layers.routing import RoutingCapsules
from hcapsnet_ext.layers.rule_layer import RuleLayer
from hcapsnet_ext.layers.rules import AttentionCapsules, InvertedCapsules, KMeansCapsules, SelfRoutingCapsules
from hcapsnet_ext.layers.spread_loss import SpreadLoss

__all__ = [
    "INPUT_LENGTH",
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
    "SpreadLoss",
]
