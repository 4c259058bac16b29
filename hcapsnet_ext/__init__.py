"""Dynamic routing for capsule networks."""

from hcapsnet_ext import reference
from hcapsnet_ext.diagnosis import build_info
from hcapsnet_ext.functional import dynamic_routing, route_votes, squash
from hcapsnet_ext.layers import ConvCapsules, MarginLoss, PrimaryCapsules, RoutingCapsules
from hcapsnet_ext.paths import SlowPathWarning, routing_path

__all__ = [
    "ConvCapsules",
    "MarginLoss",
    "PrimaryCapsules",
    "RoutingCapsules",
    "SlowPathWarning",
    "build_info",
    "dynamic_routing",
    "reference",
    "route_votes",
    "routing_path",
    "squash",
]
