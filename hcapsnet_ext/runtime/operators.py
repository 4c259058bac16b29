"""Makes a kernel an operator that autograd, torch.compile and torch.func all accept.

An operator is called with records: a NamedTuple of its tensors, then NamedTuples of its options. A plain
eager call goes straight to the kernel. Any other goes through torch's dispatcher, where the records' fields
become the schema's arguments of the same names.
"""

import ast
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hcapsnet_ext.runtime import backend, binary, cache, flop_counting, torch_private
from hcapsnet_ext.runtime.torch_private import describe_plain
from hcapsnet_ext.runtime.tracing import is_exporting
from hcapsnet_ext.version import __version__

_library = torch.library.Library("hcapsnet", "DEF")
# Every schema ends in this argument, which nothing reads. It tells Inductor's disk cache, which knows a graph
# by its arguments, that code compiled for another build has other states and backward formulas.
BUILD = f"{__version__}+{getattr(binary.core, 'SOURCE_HASH', '')[:12]}"

Results = tuple[Any, ...]  # tensors, and None for one that nobody wants
Run = Callable[[Any, Results], None]  # writes the results, given the tensors in their record's order


class Blank(NamedTuple):
    """An unwritten result. Without a shape, it has the layout of the operator's first tensor."""

    shape: Sequence[int] | None
    dtype: torch.dtype


class Prepared:
    """A checked call, which can be repeated on any tensors of the same shapes, strides, dtypes and device."""

    def __init__(self, operator: "Operator", tensors: Any, options: tuple[Any, ...]) -> None:
        self.operator, self.options = operator, options
        like = tensors[_first_given(tensors)]
        self._makers = [blank and _maker(blank, like) for blank in operator.describe(tensors, *options)]
        self._run = operator.prepare(tensors, *options)

    def __call__(self, tensors: Sequence[Tensor | None]) -> Results:
        """The results but the state, recorded by autograd if it wants them."""
        if is_differentiated(tensors):
            return self.operator.apply_eagerly(self, *tensors)
        return self.run(tensors)[: self.operator.public]

    def run(self, tensors: Sequence[Tensor | None]) -> Results:
        results = tuple([make and make() for make in self._makers])
        self._run(tensors, results)
        return results


def _maker(blank: Blank, like: Tensor) -> Callable[[], Tensor]:
    if blank.shape is None:
        return partial(torch.empty_strided, like.shape, like.stride(), dtype=blank.dtype, device=like.device)
    return partial(torch.empty, *blank.shape, dtype=blank.dtype, device=like.device)


class Operator:
    """The operator ``hcapsnet::<name>``. Each rule's last arguments are the records of options.

    Args:
        schema: exported programs call it, so a new argument needs a default. A last result that is named
            ``state`` is for the backward pass, and callers do not get it.
        records: the types of the records, whose fields must be the schema's arguments.
        describe: ``(tensors, ...)`` refuses arguments with which the kernel would leave its tensors, and
            returns a `Blank` or None for each result. Sizes may be symbolic.
        prepare: ``(tensors, ...)`` returns the `Run` for tensors of these shapes and strides.
        saves: ``(tensors, results)`` returns what the backward pass needs.
        backward: ``(saved, wanted, upstream, ...)`` returns the wanted gradients by their tensors' names. An
            absent upstream gradient is None.
        vmap: ``(size, dims, tensors, ...)`` returns the results and their mapped axes.
        flops: ``(tensors, ...)`` counts the arithmetic.
    """

    def __init__(
        self,
        schema: str,
        records: Sequence[Any],
        *,
        describe: Callable[..., Sequence[Blank | None]],
        prepare: Callable[..., Run],
        saves: Callable[[Any, Results], Sequence[Tensor | None]],
        backward: Callable[..., dict[str, Any]],
        vmap: Callable[..., Any],
        flops: Callable[..., int] | None = None,
    ) -> None:
        schema = " ".join(schema.split())
        name, arguments, results = re.split(r"\( ?| ?\) -> ", schema, maxsplit=2)
        declared = [argument.split()[1].partition("=") for argument in arguments.split(",")]
        self._names = [name for name, _, _ in declared]
        self._defaults = {name: ast.literal_eval(default) for name, _, default in declared if default}
        self._records, self._fields = records, [record._fields for record in records]
        if unmatched := set(self._names) ^ {"build", *(field for fields in self._fields for field in fields)}:
            raise TypeError(f"{sorted(unmatched)} must be both in the schema of {name} and in its records")
        self._has_one_result, self._has_state = results == "Tensor", results.endswith("state)")
        self.public = -1 if self._has_state else None  # the end of the results that callers get
        self.describe, self.prepare, self._saves = describe, prepare, saves
        self._backward, self._vmap = backward, vmap

        title = name.title().replace("_", "")
        eager = _function(f"HcapsnetEager{title}", forward=self._run_and_save, backward=self._eager_gradients)
        self.apply_eagerly = eager.apply
        _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.overload = getattr(torch.ops.hcapsnet, name).default
        self._register(name, title)
        if flops is not None:
            flop_counting.register(
                self.overload.overloadpacket, lambda *arguments, out_val: flops(*self._bind(arguments))
            )

    # The eager path.

    def __call__(self, tensors: Any, *options: Any) -> Results:
        """The results but the state."""
        described = describe_plain(tensors)
        if described is None:
            return self.dispatch(tensors, *options)[: self.public]
        return self._prepared(described, tensors, options)(tensors)

    def run(self, tensors: Any, *options: Any) -> Results:
        """All the results, from the kernel itself, with no autograd."""
        described = [x is not None and (x.shape, x.stride(), x.dtype, x.device) for x in tensors]
        return self._prepared(tuple(described), tensors, options).run(tensors)

    def _prepared(self, described: tuple[Any, ...], tensors: Any, options: tuple[Any, ...]) -> Prepared:
        key = (self, described, options)
        return cache.entries.get(key) or cache.remember(key, Prepared(self, tensors, options))

    def _run_and_save(self, ctx: Any, prepared: Prepared, *tensors: Tensor | None) -> Results:
        results = prepared.run(tensors)
        self._save(ctx, tensors, prepared.options, results)
        return results[: self.public]

    def _save(self, ctx: Any, tensors: Any, options: Sequence[Any], results: Results) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*self._saves(tensors, results))
        ctx.options = options

    def _eager_gradients(self, ctx: Any, *upstream: Tensor | None) -> Results:
        names = self._fields[0]
        wanted = tuple(compress(names, ctx.needs_input_grad[1:]))
        return None, *map(self._backward(ctx.saved_tensors, wanted, upstream, *ctx.options).get, names)

    # The dispatcher's path, whose functions get the schema's arguments in order.

    def dispatch(self, tensors: Any, *options: Any) -> Results:
        """All the results, through the dispatcher. One that nobody wants is an empty tensor."""
        named = {"build": BUILD if torch.compiler.is_compiling() and not is_exporting() else ""}
        for fields, record in zip(self._fields, (tensors, *options), strict=True):
            named.update(dict(zip(fields, record, strict=True)))
        results = self.overload(*[named[name] for name in self._names])
        return (results,) if self._has_one_result else tuple(results)

    def _bind(self, arguments: Sequence[Any]) -> list[Any]:
        """The records. The dispatcher leaves out trailing arguments that have their default."""
        named = self._defaults | dict(zip(self._names, arguments, strict=False))
        return [record(*[named[field] for field in record._fields]) for record in self._records]

    def _register(self, name: str, title: str) -> None:
        _library.impl(name, self._kernel, "CPU")
        _library.impl(name, self._kernel, "CUDA")
        torch.library.register_fake(self.overload, self._fake_kernel, lib=_library)
        if torch_private.failure:  # only exported programs then reach the operator
            torch.library.register_autograd(
                self.overload, self._gradients, setup_context=self._setup_context, lib=_library
            )
            return
        self._recorded = _function(
            f"Hcapsnet{title}",
            forward=self._run_below_autograd,
            setup_context=self._setup_context,
            backward=self._gradients,
            jvp=self._refuse_tangents,
            vmap=self._map,
        )
        # Not register_autograd: torch.func refuses its formulas, and it drops tangents without a word.
        _library.impl(name, self._record, "Autograd")
        _library.impl(name, self._recorded.apply, torch_private.TRANSFORMS_KEY)

    def _as_schema_says(self, results: Results, like: Tensor) -> Any:
        filled = tuple(like.new_empty((0,)) if result is None else result for result in results)
        return filled[0] if self._has_one_result else filled

    def _kernel(self, *arguments: Any) -> Any:
        tensors, *options = self._bind(arguments)
        like = tensors[_first_given(tensors)]
        backend.require_device(like)
        return self._as_schema_says(self.run(tensors, *options), like)

    def _fake_kernel(self, *arguments: Any) -> Any:
        tensors, *options = self._bind(arguments)
        like = tensors[_first_given(tensors)]
        return self._as_schema_says(allocate(self.describe(tensors, *options), like), like)

    def _run_below_autograd(self, *arguments: Any) -> Any:
        with torch_private.below_autograd():
            return self.overload(*arguments)

    def _record(self, *arguments: Any) -> Any:
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if is_differentiated(tensors) or torch_private.in_forward_mode():
            return self._recorded.apply(*arguments)
        # Compiled graphs come this way, and are spared a second trip through the dispatcher.
        return (self._run_below_autograd if describe_plain(tensors) is None else self._kernel)(*arguments)

    def _setup_context(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        tensors, *options = self._bind(inputs)
        self._save(ctx, tensors, options, (output,) if self._has_one_result else output)
        if self._has_state:
            ctx.mark_non_differentiable(output[-1])

    def _gradients(self, ctx: Any, *upstream: Tensor | None) -> Results:
        names = self._names[: len(ctx.needs_input_grad)]
        wanted = tuple(compress(names, ctx.needs_input_grad))
        gradients = self._backward(ctx.saved_tensors, wanted, upstream[: self.public], *ctx.options)
        return tuple(gradients.get(name) if name in wanted else None for name in names)

    def _map(self, info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
        named = dict(zip(self._names, dims, strict=False))
        mapped = self._records[0](*map(named.get, self._fields[0]))
        results, axes = self._vmap(info.batch_size, mapped, *self._bind(arguments))
        return (results[0], axes[0]) if self._has_one_result else (results, axes)

    def _refuse_tangents(self, *_: Any) -> None:
        raise NotImplementedError(f'{self.overload} has no forward-mode derivative; use backend="reference"')


def _function(name: str, **rules: Callable[..., Any]) -> Any:
    return type(name, (torch.autograd.Function,), {key: staticmethod(rule) for key, rule in rules.items()})


def _first_given(tensors: Sequence[Tensor | None]) -> int:
    for at, tensor in enumerate(tensors):
        if tensor is not None:
            return at
    raise ValueError("expected at least one tensor")


def allocate(blanks: Sequence[Blank | None], like: Tensor) -> Results:
    return tuple(
        blank
        and (
            torch.empty_like(like) if blank.shape is None else like.new_empty(blank.shape, dtype=blank.dtype)
        )
        for blank in blanks
    )


def is_differentiated(tensors: Sequence[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def zero_results(tensors: Any, results: Results) -> None:
    """The `Run` of a call with no samples."""
    for result in results:
        if result is not None:
            result.zero_()
