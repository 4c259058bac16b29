"""EM routing's argument checks, and its operators as a stored program calls them."""

import warnings

import pytest
import torch
from small_models import ClassEM, ConvEM, DenseEM, step
from test_operators import FAULTS, OperatorCalls
from torch.utils.flop_counter import FlopCounterMode

from hcapsnet_ext import class_em_routing, conv_em_routing, em_routing
from hcapsnet_ext.ops.em import launch
from hcapsnet_ext.ops.em.call import Options, Pass, Tensors, Windows
from hcapsnet_ext.runtime import binary
from hcapsnet_ext.runtime.operators import allocate

OPERATORS = ("em_route", "em_route_backward")
FUNCTIONS = {
    em_routing: ((2, 8), 8, {}),
    conv_em_routing: ((2, 3, 3, 2), 8, {"kernel_size": 2}),
    class_em_routing: ((2, 3, 3, 2), 2, {}),
}


def arguments_of(function):
    capsules, matrices, options = FUNCTIONS[function]
    tensors = torch.ones(*capsules, 4), torch.ones(capsules), torch.ones(matrices, 3, 2, 2), *torch.ones(2, 3)
    return dict(zip(Tensors._fields, tensors, strict=True)) | options


SPOILERS = {
    "a list": lambda tensor: tensor.tolist(),
    "none": lambda _: None,
    "integers": lambda tensor: tensor.long(),
    "a number": lambda tensor: tensor.sum(),
    "short": lambda tensor: tensor[..., :-1],
    "float64": lambda tensor: tensor.double(),
    "elsewhere": lambda tensor: tensor.to("meta"),
    "sparse": lambda tensor: tensor.to_sparse(),
}


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("name", Tensors._fields)
def test_a_wrong_tensor_is_named(function, name):
    arguments = arguments_of(function)
    for spoil in SPOILERS.values():
        for backend in ("auto", "reference"):
            with pytest.raises((TypeError, ValueError), match=rf"\b{name} (must|is|has)"):
                function(**arguments | {name: spoil(arguments[name])}, backend=backend)


WRONG_OPTIONS = {
    "iterations": [0, 2.0, True, 2**31],
    "matrix_pose": ["yes"],
    "variant": ["G", None],
    "inverse_temperature": [-1, float("nan"), torch.tensor(0.1)],
    "variance_floor": [0, 1e-13, float("inf"), "small"],
    "backend": ["cuda"],
}
OWN_OPTIONS = {
    conv_em_routing: {"kernel_size": [0, 4, (2, 2, 2), 2.0, None], "stride": [0, (1, -1), (1,)]},
    class_em_routing: {"add_coordinates": ["no"]},
}


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_wrong_option_is_named(function):
    for name, values in (WRONG_OPTIONS | OWN_OPTIONS.get(function, {})).items():
        for value in values:
            with pytest.raises((TypeError, ValueError), match=name):
                function(**arguments_of(function) | {name: value})


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_weight_for_other_inputs_is_refused(function):
    with pytest.raises(ValueError, match="weight must have"):
        function(**arguments_of(function) | {"weight": torch.ones(5, 3, 2, 2)})


def test_a_stride_beyond_the_map_gives_one_window():
    arguments = arguments_of(conv_em_routing) | {"u": torch.randn(2, 3, 3, 2, 4)}
    torch.testing.assert_close(*[conv_em_routing(**arguments, stride=stride) for stride in (2**40, 2)])


def operator_arguments(kind, name):
    native, _ = kind.twins(torch.float32)
    with OperatorCalls() as mode:
        step(native, native.sample())
    return mode.seen[name]


def operator(name):
    return getattr(torch.ops.hcapsnet, name).default


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name"), [(ConvEM, OPERATORS[0]), (ClassEM, OPERATORS[1])])
def test_opcheck(zeroed_results, kind, name):
    def leaf(key, value):
        is_tensor = isinstance(value, torch.Tensor)
        return value.detach().clone().requires_grad_(key != "state") if is_tensor else value

    warnings.filterwarnings("ignore", ".*second derivatives of EM")
    arguments = tuple(leaf(*pair) for pair in operator_arguments(kind, name).items())
    assert set(torch.library.opcheck(operator(name), arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("kind", [DenseEM, ConvEM, ClassEM])
@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_refuses_what_would_leave_its_tensors(kind, name, launches):
    valid = operator_arguments(kind, name)
    tensors = [key for key, value in valid.items() if isinstance(value, torch.Tensor)]
    changes = [{key: spoil(valid[key])} for key in tensors for spoil in FAULTS.values()]
    changes += [{key: valid[key].half() for key in tensors}, {"iterations": 0}, {"variant": "other"}]
    changes += [{"row_stride": 0}, {"column_stride": -1}, {"kernel_rows": -1}, {"kernel_rows": 50}]
    changes += [{"variance_floor": 0.0}, {"kernel_rows": 1, "kernel_columns": 1, "add_coordinates": True}]
    if "state" in valid:
        changes.append({"iterations": valid["iterations"] + 1})
    launches.clear()
    for change in changes:
        with pytest.raises((TypeError, ValueError)):
            operator(name)(*(valid | change).values())
    assert not launches


def test_a_state_that_was_moved_gives_the_same_gradients():
    valid = operator_arguments(ConvEM, OPERATORS[1])
    state, backward = valid["state"], operator(OPERATORS[1])
    for moved in (torch.cat([state[:1], state])[1:], torch.stack([state, state], 1)[:, 0]):
        results = backward(*(valid | {"state": moved}).values())
        torch.testing.assert_close(results, backward(*valid.values()), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("outputs", "side", "iterations"), [(1, 1, 1), (16, 4, 2), (17, 3, 4)])
def test_the_kernels_stay_inside_the_state(path, monkeypatch, dtype, outputs, side, iterations):
    shapes = (3, 4, 3, 2, side * side), (3, 4, 3, 2), (8, outputs, side, side), (outputs,), (outputs,)
    tensors = Tensors(*(torch.rand(shape, dtype=dtype, device=path.device) for shape in shapes))
    call = (tensors, Options(iterations, True, "gritzman", 0.01, 0.1), Windows(2, 2, 1, 1, False), Pass(True))
    v, act, state = allocate(launch.describe_forward(*call), tensors.u)
    guarded = state.new_full((len(state) + 1024,), -7.0)
    launch.prepare_forward(*call)(tensors, (v, act, guarded[: len(state)]))
    assert (guarded[len(state) :] == -7).all()
    # Nor is the formula generous: all couplings, and each Gaussian's rows, are written.
    assert (guarded != -7).sum() >= 18 * outputs * ((iterations - 1) * 8 + iterations * (3 * side * side + 3))

    monkeypatch.setattr(launch, "state_size", lambda _: 16)
    with pytest.raises(ValueError, match="state is too small"):
        launch.prepare_forward(*call)(tensors, (v, act, guarded[:16]))


def test_only_training_keeps_a_state(monkeypatch):
    sizes, run = [], binary.run
    monkeypatch.setattr(binary, "run", lambda *call: (sizes.append(call[1].state_bytes), run(*call)))
    native, _ = ConvEM.twins()
    for is_training in (False, True):
        with torch.set_grad_enabled(is_training):
            native(*native.sample())
    assert sizes[0] == 0 < sizes[1]


def test_flops_are_counted():
    arguments = arguments_of(em_routing)
    arguments["u"].requires_grad_()
    with FlopCounterMode(display=False) as counter:
        v, _ = em_routing(**arguments, iterations=2)
        forward = counter.get_total_flops()
        v.sum().backward()
    sweep = 2 * (2 * 8 * 3 * 4) * (2 + 2)
    assert (forward, counter.get_total_flops()) == (3 * sweep, 7 * sweep)
