"""The `torch.nn` modules."""

from hcapsnet_ext.layers.conv import ConvCapsules
from hcapsnet_ext.layers.margin_loss import MarginLoss
from hcapsnet_ext.layers.primary import PrimaryCapsules
from hcapsnet_ext.layers.routing import RoutingCapsules

__all__ = ["ConvCapsules", "MarginLoss", "PrimaryCapsules", "RoutingCapsules"]
