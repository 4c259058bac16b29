"""What a layer was found to compute, and how to compute that with the kernels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hcapsnet_ext.accelerate.layouts import BATCH, INPUTS, Layout, Sizes, rearranged, shape_of, sizes_in
from hcapsnet_ext.accelerate.settings import Setting, attribute
from hcapsnet_ext.functional import dynamic_routing, route_votes, squash
from hcapsnet_ext.rules import attention_routing, inverted_routing, kmeans_routing

OUR_LAYOUTS: dict[str, Layout] = {
    "u": (BATCH, INPUTS, "d"),
    "votes": (BATCH, INPUTS, "j", "e"),
    "weight": (INPUTS, "j", "eq", "dp"),  # A pose is multiplied from the right.
    "bias": ("j", "e"),
    "last_bias": ("j", "e"),  # added in the last iteration only
    "logits": (BATCH, INPUTS, "j"),
    "coupling_bias": (INPUTS, "j"),
    "gain": ("e",),
    "shift": ("e",),
    "start": (BATCH, "j", "e"),
    "input_mask": (BATCH, INPUTS),
    "zeroing_mask": (BATCH, INPUTS),  # zeroes inputs, which still take part in the softmax
    "output_mask": (BATCH, "j"),
    "v": (BATCH, "j", "e"),
    "lengths": (BATCH, "j"),
    "coupling": (BATCH, INPUTS, "j"),
}
MASKS = ("input_mask", "zeroing_mask", "output_mask")


class Operand(NamedTuple):
    origin: str  # "argument", "attribute", or "randn" for numbers that each call draws
    name: str
    layout: Layout = ()
    is_inverted: bool = False  # a mask that marks what is left out


class Result(NamedTuple):
    quantity: str  # "v", "lengths" or "coupling"
    layout: Layout
    memory_order: tuple[int, ...]  # the axes by falling stride, on which a caller's `view` depends


class OwnSquash(NamedTuple):
    """A squash in the layer's own code, which the kernels call between their steps."""

    function: Setting
    arguments: tuple[int, ...]  # after the sums: nothing, or their last axis

    def bound_to(self, layer: nn.Module) -> Callable[[Tensor], Tensor]:
        function = self.function.read(layer)
        return lambda s: function(s, *self.arguments)


@dataclass(frozen=True)
class Rule:
    """A routing, with the place and the layout of each of its tensors. It holds no tensor itself."""

    operands: dict[str, Operand]  # by their names in OUR_LAYOUTS
    sizes: dict[str, int]
    routing: str = "dynamic"
    options: dict[str, Any] = field(default_factory=dict)
    results: tuple[Result, ...] = ()
    container: type | None = None  # tuple or list, if the layer returns one
    squeezes: bool = False  # results lose every axis of size one, even the batch's

    @property
    def capsules(self) -> Operand:
        return self.operands["u" if "u" in self.operands else "votes"]

    def sizes_for(self, arguments: Mapping[str, Any]) -> dict[str, int]:
        return sizes_in(arguments[self.capsules.name].shape, self.capsules.layout, self.sizes)

    def __call__(self, layer: nn.Module, arguments: Mapping[str, Any]) -> Any:
        sizes = self.sizes_for(arguments)
        quantities = self.route(layer, self.tensors(layer, arguments, sizes))
        results = [self._shaped(quantities[result.quantity], result, sizes) for result in self.results]
        if self.container is None:
            return results[0]
        return results if self.container is list else tuple(results)

    def tensors(self, layer: nn.Module, arguments: Mapping[str, Any], sizes: Sizes) -> dict[str, Tensor]:
        """The operands in our layouts."""
        like, tensors = arguments[self.capsules.name], {}
        for role, (origin, name, layout, is_inverted) in self.operands.items():
            if origin == "randn":
                tensor = torch.randn(shape_of(layout, sizes), device=like.device)
            else:
                tensor = arguments[name] if origin == "argument" else attribute(layer, name)
            tensor = rearranged(tensor, layout, OUR_LAYOUTS[role], sizes)
            if role in MASKS:
                tensor = tensor == 0 if is_inverted else tensor != 0
            if role not in ("u", "votes", "weight"):
                # A plain attribute, unlike a buffer, stays behind when its layer is moved.
                tensor = tensor.to(like.device).expand(shape_of(OUR_LAYOUTS[role], sizes))
            tensors[role] = tensor
        return tensors

    def route(self, layer: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The quantities that the results need, in our layouts."""
        wanted = [result.quantity for result in self.results]
        options = {**self.options, "return_coupling": "coupling" in wanted}
        if isinstance(options.get("activation"), OwnSquash):
            options["activation"] = options["activation"].bound_to(layer)
        if self.routing == "dynamic":
            found = _route_dynamically(dict(tensors), options)
        elif self.routing == "inverted":
            found = inverted_routing(**{**options, **tensors})
        elif self.routing == "kmeans":
            found = kmeans_routing(tensors["u"], tensors["weight"], **options)
        else:
            found = attention_routing(tensors["u"], tensors["weight"], tensors["coupling_bias"], **options)
        quantities = {"v": found[0], "coupling": found[1]} if "coupling" in wanted else {"v": found}
        if "lengths" in wanted:
            quantities["lengths"] = torch.linalg.vector_norm(quantities["v"], dim=-1)
        return quantities

    def _shaped(self, tensor: Tensor, result: Result, sizes: Sizes) -> Tensor:
        tensor = rearranged(tensor, OUR_LAYOUTS[result.quantity], result.layout, sizes)
        order = result.memory_order
        # Always a copy, so that the caller may change it in place.
        tensor = tensor.permute(order).clone(memory_format=torch.contiguous_format)
        tensor = tensor.permute([order.index(axis) for axis in range(len(order))])
        return tensor.squeeze() if self.squeezes else tensor


def _route_dynamically(tensors: dict[str, Any], options: dict[str, Any]) -> Any:
    has_votes = "votes" in tensors
    capsules = tensors.pop("votes" if has_votes else "u")
    kept, last_bias = tensors.pop("zeroing_mask", None), tensors.pop("last_bias", None)
    if kept is not None:
        capsules = torch.where(kept[..., None, None] if has_votes else kept[..., None], capsules, 0)
    route: Callable = route_votes if has_votes else dynamic_routing
    if last_bias is None:
        return route(capsules, **tensors, **options)
    found = route(capsules, **tensors, **{**options, "activation": None})
    s = found[0] if options["return_coupling"] else found
    v = squash(s + last_bias, squash_k=options.get("squash_k", 1.0), eps=options["eps"])
    return (v, found[1]) if options["return_coupling"] else v
