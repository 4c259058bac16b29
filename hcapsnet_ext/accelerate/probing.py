"""Calls a float64 copy of a layer with chosen numbers, and refuses layers that such calls cannot check."""

import random
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hcapsnet_ext.accelerate import isolation
from hcapsnet_ext.accelerate.finding import Call
from hcapsnet_ext.accelerate.isolation import cloned, map_tensors, tensors_in
from hcapsnet_ext.accelerate.layouts import Sizes
from hcapsnet_ext.accelerate.operations import InFloat64, Recorder, memory_of
from hcapsnet_ext.accelerate.rule import OwnSquash
from hcapsnet_ext.accelerate.settings import Reach, is_plain, summary
from hcapsnet_ext.accelerate.shrinking import Shrink, shrink_for
from hcapsnet_ext.accelerate.wrapping import has_hooks, restore

_MOST_TENSORS = 3  # a weight, a bias and logits


class Refusal(Exception):
    """Why a layer is left as it is."""


def is_mask(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or bool(((tensor == 0) | (tensor == 1)).all())


def bare_copy(layer: nn.Module, copy: Any) -> nn.Module:
    """A copy that runs the layer's own `forward`, and none of the user's hooks."""
    layer = copy(layer)
    for module in layer.modules():
        restore(module)
        for hooks in isolation.HOOKS:
            vars(module)[hooks] = type(vars(module)[hooks])()
    return layer


def refuse_unless_replaceable(layer: nn.Module, calls: list[Call]) -> None:
    """Raise `Refusal` for what can be seen without running the layer."""
    if "forward" in vars(layer):
        raise Refusal("its `forward` has been replaced on the object")
    for name, module in layer.named_modules():
        if name and has_hooks(module):
            raise Refusal(f"its submodule `{name}` has a hook, which would no longer be called")
        if nn.utils.parametrize.is_parametrized(module):
            raise Refusal("it has a parametrization; register that after accelerating")
    for call in calls:
        for name, value in call.arguments.items():
            if not (isinstance(value, Tensor) or is_plain(value)):
                raise Refusal(f"its argument `{name}` is neither a tensor nor a plain value")
    own = {id(tensor) for tensor in isolation.own_tensors(layer).values()}
    reach = Reach(layer)
    for name in reach.enclosed_variables():
        raise Refusal(f"it reads `{name}` from an enclosing function, where a change would go unnoticed")
    for setting, value in reach.settings.items():
        if any(id(tensor) not in own for tensor in tensors_in(value)):
            raise Refusal(f"it reads `{setting.path}`, which holds a tensor that is not the layer's own")


class Probe:
    """A layer in one mode, with an example call that `shrink` makes quick to run."""

    def __init__(self, layer: nn.Module, call: Call, training: bool, shrink: Shrink | None) -> None:
        self.shrink = shrink
        self.layer = bare_copy(layer, isolation.float64_copy)
        self.layer.train(training)
        self._reach = Reach(self.layer)
        self.settings = {setting: summary(setting.read(self.layer)) for setting in self._reach.settings}
        self._own = isolation.own_tensors(self.layer)
        self._state = self._current_state()
        self.full_call = Call(map_tensors(isolation.widened, call.arguments), call.positional)
        self.call = shrink(self.full_call) if shrink else self.full_call
        try:
            self._record()
        except Refusal:
            raise
        except Exception as error:
            if self.call is self.full_call:
                raise Refusal(f"it cannot run in float64: {type(error).__name__}: {error}") from error
            raise ResizeError from error
        self.trained = cloned(self.tensors)
        self._noise = {name: torch.randn_like(tensor) for name, tensor in self.tensors.items()}
        for tensor in self.tensors.values():
            tensor.requires_grad_()  # A frozen parameter may be thawed later.

    def _record(self) -> None:
        call = Call(map_tensors(_tracked_copy, self.call.arguments), self.call.positional)
        given = {name: value for name, value in call.arguments.items() if isinstance(value, Tensor)}
        floats = [value for value in given.values() if value.is_floating_point()]
        # The capsules are the largest argument, whatever they hold: an example may be all zeros.
        capsules = max(floats, key=torch.numel, default=None)
        self.masks = [name for name, value in given.items() if value is not capsules and is_mask(value)]
        sources = [*self._own.values(), *(value for name, value in given.items() if name not in self.masks)]
        recorder = Recorder(sources)
        with torch.enable_grad():
            self.result = self._run(call, recorder)
        self.operations, self.draws = recorder.operations, recorder.draws
        self.inputs = {
            name: value.detach() for name, value in given.items() if memory_of(value) in recorder.seen
        }
        self.tensors = {name: value for name, value in self._own.items() if memory_of(value) in recorder.used}
        if recorder.unsafe:
            raise Refusal(f"it calls `{recorder.unsafe[0]}`, which no known routing does")
        if _has_custom_backward(self.result):
            raise Refusal("it has a backward pass of its own")
        if len(self.tensors) > _MOST_TENSORS or not all(map(torch.is_floating_point, self.tensors.values())):
            raise Refusal(f"it uses more than a weight, a bias and logits: {', '.join(self.tensors)}")
        outputs = self.result if type(self.result) in (list, tuple) else [self.result]
        if not outputs or not all(isinstance(output, Tensor) for output in outputs):
            raise Refusal("it returns something other than a tensor, or a tuple or list of tensors")

    @property
    def normalises(self) -> bool:
        """Whether it uses layer normalisation, as of the known routings only inverted routing does."""
        return any(operation.name == "layer_norm" for operation in self.operations)

    def own_squashes(self, sizes: Sizes) -> list[OwnSquash]:
        """The layer's functions that are named as a squash, and that keep the shape of sums [B, J, E]."""
        found = []
        for setting in self._reach.callables:
            if re.search("squash|activ|nonlin", setting.path.split(".")[-1], re.IGNORECASE):
                found += [OwnSquash(setting, ()), OwnSquash(setting, (-1,))]
        return [each for each in found if self._keeps_shape(each, sizes)]

    def _keeps_shape(self, squash: OwnSquash, sizes: Sizes) -> bool:
        like = next(tensor for tensor in self.inputs.values() if tensor.is_floating_point())
        sums = [like.new_ones(batch, sizes["j"], sizes["e"]) for batch in (1, 2)]
        try:
            return all(squash.bound_to(self.layer)(s).shape == s.shape for s in sums)
        except Exception:
            return False

    def fill(self, scales: Mapping[str, float] | None) -> None:
        """Give the layer's tensors random numbers of these deviations, or with None their own."""
        with torch.no_grad():
            for name, tensor in self.tensors.items():
                tensor.copy_(self.trained[name] if scales is None else self._noise[name] * scales[name])

    def run(self, call: Call) -> Any:
        """The layer's result, with the same random draws in every call."""
        isolation.seed(0)
        return self._run(call, None)

    def _run(self, call: Call, recorder: Recorder | None) -> Any:
        watched = {f"its argument `{name}`": value for name, value in call.arguments.items()}
        watched |= {f"`{name}`": tensor for name, tensor in self._own.items()}
        watched = {name: value for name, value in watched.items() if isinstance(value, Tensor)}
        before, generators = cloned(watched), _other_generators()
        # Copies, since changing a leaf in place would raise before it could be reported.
        given = map_tensors(torch.clone, call.arguments) if recorder is None else call.arguments
        with InFloat64(), recorder or InFloat64():
            result = Call(given, call.positional).run(self.layer.forward)
        watched |= {f"its argument `{name}`": given[name] for name in given if torch.is_tensor(given[name])}
        state = self._current_state()
        changed = [f"`{name}`" for name in state | self._state if state.get(name) != self._state.get(name)]
        changed += [name for name, tensor in watched.items() if not _is_same(tensor, before[name])]
        if changed:
            raise Refusal(f"a call changes {changed[0]}, which the kernels would not do")
        if _other_generators() != generators:
            raise Refusal("it draws random numbers from Python or NumPy")
        return result

    def _current_state(self) -> dict[str, Any]:
        state = {setting.path: summary(setting.read(self.layer)) for setting in self._reach.settings}
        for prefix, module in self.layer.named_modules():
            members = {**vars(module), **module._parameters, **module._buffers}
            for name, value in members.items():
                if name not in ("_parameters", "_buffers"):
                    length = len(value) if hasattr(value, "append") or isinstance(value, set) else None
                    identities = [id(tensor) for tensor in tensors_in(value)]
                    state[f"{prefix}.{name}".lstrip(".")] = (summary(value), identities, length)
        return state


class ResizeError(Exception):
    """The layer does not take a smaller call than the example."""


def probes_of(layer: nn.Module, call: Call, training: bool) -> Iterator[Probe]:
    """A probe with a batch of two. Then the example itself, if that failed or axis 0 may not be the batch."""
    try:
        probe = Probe(layer, call, training, shrink_for(layer, call))
        yield probe
        given, probed = (tensors_in(each.arguments)[0] for each in (call, probe.call))
        if len(given) > 1 or given.shape[1:] != probed.shape[1:]:
            return
    except ResizeError:
        pass
    yield Probe(layer, call, training, None)


def _tracked_copy(tensor: Tensor) -> Tensor:
    with torch.enable_grad():
        return tensor.detach().requires_grad_(tensor.is_floating_point()).clone()


def _is_same(tensor: Tensor, other: Tensor) -> bool:
    if tensor.shape != other.shape:
        return False
    return torch.equal(tensor, other) or torch.allclose(tensor, other, 0, 0, equal_nan=True)


def _other_generators() -> Any:
    numpys: Any = np.random.get_state()
    return random.getstate(), numpys[1].tobytes(), numpys[2:]


def _has_custom_backward(result: Any) -> bool:
    nodes, visited = [tensor.grad_fn for tensor in tensors_in(result)], set()
    while nodes:
        node = nodes.pop()
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            return True
        if node is not None and node not in visited:
            visited.add(node)
            nodes += [following for following, _ in node.next_functions]
    return False
