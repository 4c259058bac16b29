"""What every layer that routes has in common, whatever its rule."""

from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from torch import Tensor, nn

from hcapsnet_ext.layers import importing
from hcapsnet_ext.layers.initialisation import Fan, fan_of
from hcapsnet_ext.runtime.checks import check_flag, check_tensor
from hcapsnet_ext.runtime.tracing import fx_leaf

Layer = TypeVar("Layer", bound="RoutedLayer")


class RoutedLayer(nn.Module):
    """Routes [..., in_capsules, in_dim] to [..., out_capsules, out_dim].

    A subclass is built from those four sizes and keywords, among them ``share_weights``, ``device`` and
    ``dtype``. It is called with u and the keywords ``input_mask``, ``return_coupling`` and, if it has
    activations, ``a``. It returns v, then its activations if it has them, then the couplings if asked.
    """

    # Each parameter's axes, in the letters of a layout.
    parameter_axes: ClassVar[dict[str, str]] = {"weight": "IJED"}
    has_activations: ClassVar[bool] = False
    _needs_weight: ClassVar[bool] = True
    matrix_pose = False
    in_capsules: int | None
    in_dim: int
    out_capsules: int | None
    out_dim: int | None
    return_coupling: bool
    share_weights: str | None
    weight: nn.Parameter

    @property
    def ignores_zero_inputs(self) -> bool:
        """Whether an input of zeros, with no activation, changes no output, so that it needs no mask."""
        return False

    @classmethod
    def _options_for(cls, parameters: Mapping[str, Tensor]) -> dict[str, Any]:
        """The constructor's options that give a layer these parameters."""
        return {}

    @classmethod
    def _with_sizes(cls: type[Layer], sizes: list[Any], **options: Any) -> Layer:
        """A layer whose weight has these four sizes."""
        return cls(*sizes, **options)

    @classmethod
    def from_weight(
        cls: type[Layer], tensor: Tensor | None, layout: str, iterations: int | None = None, **options: Any
    ) -> Layer:
        """Build a layer from a copy of another project's weight, on its device and in its dtype.

        Args:
            tensor: The weight. It is None only for a class layer of self-routing.
            layout: The axes of `tensor` as letters, such as `"J I E D"`, `"1 I J E D"` or `"I D (J E)"`.
                Leaving out I or J shares the weights along it.
            iterations: The number of iterations, if it is not the layer's default.
            **options: Sizes that the tensor does not show, as in `J=10` or `out_capsules=10`; the layer's
                other parameters by name, each a tensor or a pair of a tensor and its layout; and keywords for
                the constructor.

        Returns:
            The new layer. A frozen parameter stays frozen.

        Examples:
            >>> layer = RoutingCapsules.from_weight(torch.randn(32, 8, 160), "I D (J E)", J=10)
            >>> layer.weight.shape
            torch.Size([32, 10, 16, 8])
        """
        sizes, matrix_pose = importing.pop_sizes(options), options.get("matrix_pose", cls.matrix_pose)
        axes = importing.axes_by_parameter(cls.parameter_axes, matrix_pose)
        given = {name: options.pop(name, None) for name in axes if name != "weight"}
        given = {"weight": None if tensor is None else (tensor, layout)} | given
        sources = {name: importing.with_layout(value) for name, value in given.items() if value is not None}
        if not sources or (tensor is None and cls._needs_weight):
            raise TypeError("tensor must be a tensor, got NoneType")
        values = importing.in_our_order(sources, axes, sizes, matrix_pose)
        counts, sharing = importing.layer_sizes(values, axes, sizes, layout, matrix_pose)
        first = next(iter(values.values()))
        device, dtype = options.pop("device", first.device), options.pop("dtype", first.dtype)
        if iterations is not None:
            options["iterations"] = iterations
        # Built on the meta device, so that importing draws no random numbers.
        layer = cls._with_sizes(
            counts, share_weights=sharing, device="meta", dtype=dtype, **cls._options_for(values), **options
        )
        for name, shape in layer._parameter_shapes().items():
            if name not in values:
                raise ValueError(f"{name} is needed: give {cls.__name__}.from_weight a tensor as {name}=...")
            value = importing.fitted(values[name], shape)
            if value is None:
                raise ValueError(
                    f"{name} must have shape {list(shape)} to fit the weight, got {list(values[name].shape)}"
                )
            setattr(layer, name, importing.copied(value, sources[name][0], device, dtype))
        return layer

    def convert_state_dict(
        self, state_dict: Mapping[str, Any], prefix: str, layout: str, **keys: str | tuple[str, str]
    ) -> dict[str, Any]:
        """Rename and reorder this layer's entries in a checkpoint of the model that it was ported from.

        Args:
            state_dict: The old checkpoint, which is left unchanged.
            prefix: This layer's name in the new model.
            layout: The layout of the old weight, as in `from_weight`.
            **keys: For each of the layer's parameters, its old key or a pair of that key and its layout. For
                a module inside the layer, such as an `activation`, its old name.

        Returns:
            A new dictionary that the new model can load.

        Examples:
            >>> layer, old = RoutingCapsules(32, 8, 10, 16), {"digits.W": torch.randn(10, 32, 16, 8)}
            >>> layer.convert_state_dict(old, "caps", "J I E D", weight="digits.W")["caps.weight"].shape
            torch.Size([32, 10, 16, 8])
        """
        shapes, modules = self._parameter_shapes(), dict(self.named_children())
        if set(keys) - set(modules) != set(shapes):
            raise ValueError(f"give the checkpoint's key for each of {list(shapes)}, got {list(keys)}")
        sources = {name: importing.with_layout(keys[name]) for name in shapes}
        for module in modules.keys() & keys.keys():
            for entry in modules[module].state_dict():
                sources[f"{module}.{entry}"] = (f"{keys[module]}.{entry}", None)
        old_keys = {key for key, _ in sources.values()}
        converted = {key: value for key, value in state_dict.items() if key not in old_keys}
        axes = importing.axes_by_parameter(self.parameter_axes, self.matrix_pose)
        for name, (key, own_layout) in sources.items():
            if key not in state_dict:
                raise KeyError(f"{name}={key!r} is not in the checkpoint, which has {list(state_dict)}")
            value = state_dict[key]
            if name in shapes:
                order = own_layout or (layout if name == "weight" else None)
                value = importing.converted_entry(name, key, value, order, axes[name], shapes[name])
            converted[f"{prefix.rstrip('.')}.{name}".lstrip(".")] = value
        return converted

    def _fan(self) -> Fan:
        inputs_share = self.share_weights in ("inputs", "both")
        return fan_of(self.in_capsules, self.in_dim, self.out_capsules, self.out_dim or 1, inputs_share)

    def _parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        parameters = {name: getattr(self, name) for name in self.parameter_axes}
        return {name: tuple(value.shape) for name, value in parameters.items() if value is not None}


# A layer's `forward` tests its arguments only inside such functions, since torch.fx traces with stand-ins.
@fx_leaf
def checked_capsules(u: Tensor, in_capsules: int | None, in_dim: int) -> Tensor:
    check_tensor("u", u)
    # Sizes are compared one by one, since torch 2.11 compiles `in` wrongly for symbolic ones.
    if u.dim() < 2 or u.shape[-1] != in_dim or (in_capsules and u.shape[-2] != in_capsules):
        raise ValueError(f"u must have shape [..., {in_capsules or 'I'}, {in_dim}], got {list(u.shape)}")
    return u


@fx_leaf
def wants_coupling(asked: bool | None, default: bool) -> bool:
    if asked is None:
        return default
    check_flag("return_coupling", asked)
    return bool(asked)
