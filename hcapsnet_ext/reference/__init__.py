"""Every function in plain PyTorch. These are the definitions that the kernels are tested against.

Each has the arguments and results of the package's function of the same name, without `backend`. They store
the votes, and do not check their arguments. Call the package's function with `backend="reference"` to have
them checked first.

Examples:
    >>> u, weight = torch.randn(2, 32, 8), 0.1 * torch.randn(32, 10, 16, 8)
    >>> torch.allclose(reference.dynamic_routing(u, weight), dynamic_routing(u, weight), atol=1e-5)
    True
"""

from hcapsnet_ext.reference.blocks import (
    agreement,
    softmax_coupling,
    squared_vote_lengths,
    squash,
    vote_transform,
)
from hcapsnet_ext.reference.dynamic import dynamic_routing, route_votes
from hcapsnet_ext.reference.em import class_em_routing, conv_em_routing, em_routing
from hcapsnet_ext.reference.rules import attention_routing, inverted_routing, kmeans_routing, self_routing

__all__ = [
    "agreement",
    "attention_routing",
    "class_em_routing",
    "conv_em_routing",
    "dynamic_routing",
    "em_routing",
    "inverted_routing",
    "kmeans_routing",
    "route_votes",
    "self_routing",
    "softmax_coupling",
    "squared_vote_lengths",
    "squash",
    "vote_transform",
]
