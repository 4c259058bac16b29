"""The fully connected capsule layer."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hcapsnet_ext.functional import dynamic_routing
from hcapsnet_ext.layers.initialisation import dynamic_std
from hcapsnet_ext.layers.routed import RoutedLayer, checked_capsules, wants_coupling
from hcapsnet_ext.ops.dynamic.call import Activation, Coupling, Detach, Rule, Tensors
from hcapsnet_ext.ops.dynamic.checks import check_tensors, checked_options
from hcapsnet_ext.runtime.checks import BACKENDS, check_choice, check_count, check_flag, check_non_negative
from hcapsnet_ext.runtime.tracing import fx_leaf


class RoutingCapsules(RoutedLayer):
    """A fully connected layer of `dynamic_routing`, from `[..., I, D]` to `[..., J, E]`.

    Its parameter `weight` is `[I, J, E, D]`, with size 1 along a shared axis. The routing options are kept as
    attributes of the same names.

    Args:
        in_capsules: The number of inputs, I. If they share their weights it may be None, to take any number.
        in_dim: An input's dimension, D.
        out_capsules: The number of outputs, J. If they share their weights it may be None, and each call's
            logits then give it.
        out_dim: An output's dimension, E.
        iterations: How many times the outputs are computed.
        bias: Learn a `bias [J, E]`, which starts at zero.
        learn_logits: Learn the initial `logits [I, J]`.
        share_weights: `"inputs"`, `"outputs"` or `"both"`. Outputs that share their weights differ only by
            their initial logits, so they need some.
        mask_after_softmax: Let masked inputs take part in the softmax, and zero their couplings after it.
            They must then be finite.
        softmax_over: `"outputs"` or `"inputs"`, the axis along which the couplings sum to 1.
        detach: If True, the votes get a gradient only from the last iteration, but a bias and initial logits
            get one from all. With `"agreement"`, no gradient passes through the agreement, so everything gets
            only the last iteration's.
        leaky: Add one zero logit to the softmax, which stands for "none of the above".
        activation: `"squash"`, `"exponential"`, any function of the sums `[..., J, E]`, or None to return the
            last sum unsquashed.
        squash_k: The constant in the squash's denominator; see `squash`.
        eps: Added to the squared length before its square root is taken.
        return_coupling: Also return the last couplings.
        batch_mean: Update every sample's logits by the mean agreement of the batch.
        coupling: A function that replaces the softmax. It maps logits `[..., I, J]`, in float32 or float64,
            to couplings of the same shape. It sees a masked pair as -1e9.
        accumulate: If False, the logits are the initial ones plus the last agreement alone.
        similarity: The measure of agreement. `"dot"` is a vote's dot product with its output, and `"cosine"`
            is its cosine with the output's sum, where a length counts as at least 1e-8.
        init_std: The standard deviation of the initial weights. By default it follows from the sizes.
        backend: `"auto"`, `"native"` (raise if the kernels cannot run) or `"reference"` (plain PyTorch).
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Examples:
        >>> layer = RoutingCapsules(32, 8, 10, 16)
        >>> layer(torch.randn(2, 32, 8)).shape
        torch.Size([2, 10, 16])
        >>> words = RoutingCapsules(None, 8, 10, 16, share_weights="inputs")
        >>> is_word = torch.arange(7) < torch.tensor([[7], [3]])
        >>> words(torch.randn(2, 7, 8), is_word).shape
        torch.Size([2, 10, 16])
    """

    parameter_axes: ClassVar[dict[str, str]] = {"weight": "IJED", "bias": "JE", "logits": "IJ"}
    out_dim: int
    iterations: int
    softmax_over: str
    leaky: bool
    activation: Activation
    squash_k: float
    coupling: Coupling

    def __init__(
        self,
        in_capsules: int | None,
        in_dim: int,
        out_capsules: int | None,
        out_dim: int,
        iterations: int = 3,
        *,
        bias: bool = False,
        learn_logits: bool = False,
        share_weights: str | None = None,
        mask_after_softmax: bool = False,
        softmax_over: str = "outputs",
        detach: Detach = False,
        leaky: bool = False,
        activation: Activation = "squash",
        squash_k: float = 1.0,
        eps: float = 1e-7,
        return_coupling: bool = False,
        batch_mean: bool = False,
        coupling: Coupling = None,
        accumulate: bool = True,
        similarity: str = "dot",
        init_std: float | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_choice("share_weights", share_weights, (None, "inputs", "outputs", "both"))
        inputs_share, outputs_share = (
            share_weights in ("inputs", "both"),
            share_weights in ("outputs", "both"),
        )
        if in_capsules is not None:
            check_count("in_capsules", in_capsules)
        elif learn_logits or not inputs_share:
            raise ValueError("in_capsules is needed, unless inputs share weights and no logits are learned")
        if out_capsules is not None:
            check_count("out_capsules", out_capsules)
        elif learn_logits or bias or not outputs_share:
            raise ValueError(
                "out_capsules is needed, unless outputs share weights and no bias or logits are learned"
            )
        check_count("in_dim", in_dim)
        check_count("out_dim", out_dim)
        check_flag("bias", bias)
        check_flag("learn_logits", learn_logits)
        check_choice("backend", backend, BACKENDS)
        options = Rule(
            iterations, softmax_over, mask_after_softmax, detach, leaky, activation, squash_k, eps,
            return_coupling, batch_mean, coupling, accumulate, similarity,
        )  # fmt: skip
        if init_std is not None:
            check_non_negative("init_std", init_std)

        # As plain Python numbers, since numpy's would break a compiled graph.
        self.in_capsules, self.in_dim = None if in_capsules is None else int(in_capsules), int(in_dim)
        self.out_capsules, self.out_dim = None if out_capsules is None else int(out_capsules), int(out_dim)
        self.share_weights, self.init_std, self.backend = share_weights, init_std, backend
        for name, value in checked_options(options)._asdict().items():
            setattr(self, name, value)

        def parameter(*shape: Any) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        matrices = (1 if inputs_share else in_capsules, 1 if outputs_share else out_capsules)
        self.weight = parameter(*matrices, out_dim, in_dim)
        self.bias: nn.Parameter | None
        self.logits: nn.Parameter | None
        self.register_parameter("bias", parameter(out_capsules, out_dim) if bias else None)
        self.register_parameter("logits", parameter(in_capsules, out_capsules) if learn_logits else None)
        self.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A layer that was pickled before an option existed gets that option's default."""
        super().__setstate__(state)
        for name, default in Rule._field_defaults.items():
            if not hasattr(self, name):
                setattr(self, name, default)

    def reset_parameters(self) -> None:
        """Draw new weights, and restart the bias and the learned logits."""
        if self.weight.is_meta:
            return  # Nothing to fill, and the first random draw on that device imports modules for seconds.
        nn.init.normal_(self.weight, std=self._default_std() if self.init_std is None else self.init_std)
        if self.bias is not None:
            nn.init.zeros_(self.bias)
        if self.logits is not None:
            # Outputs that share their weights differ only by their logits.
            nn.init.normal_(self.logits, std=float(self.weight.shape[1] != self.out_capsules))

    def _default_std(self) -> float:
        return dynamic_std(
            self._fan(),
            softmax_over=self.softmax_over,
            leaky=self.leaky,
            iterations=self.iterations,
            activation=self.activation if isinstance(self.activation, str) else None,
            squash_k=self.squash_k,
            first_coupling=self._first_coupling(),
        )

    def _first_coupling(self) -> float | None:
        """The size of a coupling function's couplings at the start: a sigmoid's are not a softmax's."""
        if self.coupling is None:
            return None
        fan = self._fan()
        zeros = torch.zeros(1, fan.inputs, fan.outputs, device=self.weight.device)
        try:
            with torch.no_grad():
                size = self.coupling(zeros).abs().mean().item()
        except (RuntimeError, IndexError) as error:
            raise ValueError(
                f"coupling failed on zeros of shape {list(zeros.shape)}, which choose the scale of the "
                "initial weights. Give init_std if it cannot take them"
            ) from error
        return size if math.isfinite(size) else None

    def forward(
        self,
        u: Tensor,
        input_mask: Tensor | None = None,
        *,
        output_mask: Tensor | None = None,
        logits: Tensor | None = None,
        return_coupling: bool | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Route a batch of capsules.

        Args:
            u: Input capsules, `[..., I, D]`.
            input_mask: Boolean `[..., I]`. An input marked False has no effect, even if it is NaN.
            output_mask: Boolean `[..., J]`. An output marked False is left out of the softmax, and is zero.
            logits: Initial logits that broadcast to `[..., I, J]`. They are added to any learned ones.
            return_coupling: Overrides the layer's own setting for this call.

        Returns:
            The outputs `v [..., J, E]`. With `return_coupling`, the pair of `v` and the couplings
            `[..., I, J]`.
        """
        u = checked_capsules(u, self.in_capsules, self.in_dim)
        options = {name: getattr(self, name) for name in Rule._fields}
        options["return_coupling"] = wants_coupling(return_coupling, self.return_coupling)
        return dynamic_routing(
            u,
            self.weight,
            bias=self.bias,
            logits=_initial_logits(u, self.weight, self.logits, logits, self.out_capsules),
            input_mask=input_mask,
            output_mask=output_mask,
            backend=self.backend,
            **options,
        )

    @property
    def ignores_zero_inputs(self) -> bool:
        return self.softmax_over == "outputs" and self.coupling is None

    @classmethod
    def _options_for(cls, parameters: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"bias": "bias" in parameters, "learn_logits": "logits" in parameters}

    def extra_repr(self) -> str:
        shown = [f"{self.in_capsules}, {self.in_dim}, {self.out_capsules}, {self.out_dim}"]
        shown.append(f"iterations={self.iterations}")
        current = vars(self) | {"bias": self.bias is not None, "learn_logits": self.logits is not None}
        for name, default in (RoutingCapsules.__init__.__kwdefaults__ or {}).items():
            if current.get(name, default) != default:
                shown.append(f"{name}={current[name]!r}")
        return ", ".join(shown)


@fx_leaf
def _initial_logits(
    u: Tensor, weight: Tensor, learned: Tensor | None, given: Tensor | None, out_capsules: int | None
) -> Tensor | None:
    if given is None:
        if learned is None and weight.shape[1] != out_capsules:
            raise ValueError(
                "outputs that share their weights are all equal without initial logits: "
                "pass logits, such as random ones, or build the layer with learn_logits=True"
            )
        return learned
    # Logits set J where the weight has none, but the layer has promised its own.
    found = check_tensors(Tensors(u, weight, None, given, None, None)).out_capsules
    if out_capsules is None:
        return given
    if found != 1 and found != out_capsules:
        raise ValueError(f"logits must end in an axis of size {out_capsules}, got {list(given.shape)}")
    if learned is not None:
        return given + learned
    return given if found == out_capsules else given.expand(*given.shape[:-1], out_capsules)
