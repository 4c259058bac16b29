"""Dynamic routing for capsule networks."""

from hcapsnet_ext import reference
from hcapsnet_ext.functional import dynamic_routing, route_votes, routing_path, squash
from hcapsnet_ext.layers import ConvCapsules, MarginLoss, PrimaryCapsules, RoutingCapsules

__all__ = [
    "ConvCapsules",
    "MarginLoss",
    "PrimaryCapsules",
    "RoutingCapsules",
    "dynamic_routing",
    "reference",
    "route_votes",
    "routing_path",
    "squash",
]
