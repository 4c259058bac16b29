"""The registered operators, called directly."""

import pytest
import torch
from small_models import assert_same, step
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from hcapsnet_ext import agreement, dynamic_routing, route_votes, softmax_coupling, squash, vote_transform
from hcapsnet_ext.runtime import binary
from hcapsnet_ext.runtime.backend import MAX_CAPSULE_DIM

OPERATORS = torch.ops.hcapsnet


class OperatorCalls(TorchDispatchMode):
    """Keeps the arguments, by name, of the last call of each of our operators."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "hcapsnet":
            names = [argument.name for argument in operator._schema.arguments]
            self.seen[operator._opname] = dict(zip(names, args, strict=False))
        return operator(*args, **kwargs or {})


def valid_arguments(weight_shape=(5, 3, 2, 4), extras=True):
    u, weight, bias, logits = [
        torch.randn(shape, requires_grad=True) for shape in [(6, 5, 4), weight_shape, (3, 2), (5, 3)]
    ]
    masks = {"input_mask": torch.rand(6, 5) < 0.8, "output_mask": torch.rand(6, 3) < 0.8}
    options = {"bias": bias, "logits": logits, **masks, "return_coupling": True} if extras else {}
    with OperatorCalls() as mode:
        outputs = dynamic_routing(squash(u), weight, 2, **options)
        sum(output.square().sum() for output in (outputs if extras else [outputs])).backward()
        dense = weight.expand(5, -1, -1, -1)
        vote_transform(u, dense, softmax_coupling(logits.expand(6, 5, 3))).square().sum().backward()
    return mode.seen


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("route", {}),
        ("route", {"weight_shape": (1, 3, 2, 4), "extras": False}),
        ("route_backward", {"extras": False}),
        ("squash", {}),
        ("squash_backward", {}),
        ("softmax", {}),
        ("softmax_backward", {}),
        ("vote_products", {}),
    ],
    ids=str,
)
def test_opcheck(zeroed_results, name, variant):
    def leaf(key, value):
        if not isinstance(value, torch.Tensor):
            return value
        return value.detach().clone().requires_grad_(value.is_floating_point() and key != "state")

    arguments = [leaf(*pair) for pair in valid_arguments(**variant)[name].items()]
    results = torch.library.opcheck(getattr(OPERATORS, name).default, tuple(arguments))
    assert set(results.values()) == {"SUCCESS"}


def test_operators_give_what_eager_calls_give(kind):
    native, plain = kind.twins()
    inputs = native.sample()
    with OperatorCalls() as mode:
        results = step(native, inputs)
    assert len(mode.seen) >= 2
    torch.testing.assert_close(results, step(native, inputs), rtol=0, atol=0)
    assert_same(results, step(plain, inputs))


FAULTS = {
    "short": lambda tensor: tensor[..., :-1],
    "fewer-rows": lambda tensor: tensor[1:],
    "more-axes": lambda tensor: tensor[None],
    "scalar": lambda tensor: tensor.flatten()[0],
    "double": lambda tensor: tensor.double(),
    "integer": lambda tensor: tensor.to(torch.int8),
    "elsewhere": lambda tensor: tensor.to("meta"),
}


@pytest.mark.parametrize(
    "name", ["route", "route_backward", "squash_backward", "softmax_backward", "vote_products"]
)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_tensor_reaches_no_kernel(launches, name, fault):
    arguments = valid_arguments()[name]
    launches.clear()
    for key, value in arguments.items():
        if isinstance(value, torch.Tensor):
            with pytest.raises((ValueError, TypeError), match=r"must|expected|cannot"), torch.no_grad():
                getattr(OPERATORS, name)(**{**arguments, key: FAULTS[fault](value)})
    assert launches == []


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("route", {"iterations": 0}, "at least 1"),
        ("route", {"softmax_over": "rows"}, "softmax_over"),
        ("route", {"activation": "relu"}, "activation"),
        ("route", {"dtype": torch.float64}, "cannot be routed"),
        ("route", {"dtype": torch.bool}, "cannot be routed"),
        ("route", {"weight": None}, "votes"),
        ("route", {"u": torch.ones(6, 0, 4), "weight": torch.ones(1, 3, 2, 4)}, "at least 1"),
        ("route", {"weight": torch.ones(5, 3, MAX_CAPSULE_DIM + 1, 4)}, "capsule dimensions"),
        ("route_backward", {"iterations": 5}, "state"),
        ("route_backward", {"grad_coupling": torch.ones(6, 5, 3)}, "return_coupling"),
        ("squash", {"s": torch.ones(())}, "axis"),
        ("squash", {"s": torch.ones(3, dtype=torch.int8)}, "float32"),
        ("squash", {"activation": "relu"}, "activation"),
        ("squash", {"dim": 1}, "from the end"),
        ("vote_products", {"wanted": "votes"}, "cannot make"),
        ("vote_products", {"capsules": None}, "cannot make"),
        ("vote_products", {"other_u": torch.ones(6, 5, 1, 4)}, "cannot make"),
    ],
)
def test_wrong_options_and_sizes_are_refused(name, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(OPERATORS, name)(**{**valid_arguments(extras=False)[name], **changes})


def test_plain_eager_calls_pass_the_dispatcher_by():
    u, weight = torch.randn(2, 5, 4, requires_grad=True), torch.randn(5, 3, 2, 4)
    assert dynamic_routing(u, weight).grad_fn.name() == "HcapsnetEagerRouteBackward"
    with OperatorCalls():
        assert dynamic_routing(u, weight).grad_fn.name() == "HcapsnetRouteBackward"


@pytest.mark.parametrize("learns_logits", [False, True])
def test_eager_and_compiled_calls_keep_the_same_state(monkeypatch, learns_logits):
    states, run = [], binary.run

    def record(kernel, problem, *more):
        states.append((problem.state_bytes, problem.keeps_every_iteration))
        run(kernel, problem, *more)

    def route(u, logits):
        return dynamic_routing(u, torch.ones(5, 3, 2, 4), logits=logits, detach=True)

    monkeypatch.setattr(binary, "run", record)
    for function in (route, torch.compile(route, backend="aot_eager", fullgraph=True)):
        u, logits = torch.randn(2, 5, 4, requires_grad=True), torch.randn(5, 3, requires_grad=learns_logits)
        function(u, logits).sum().backward()
    assert states == [(states[0][0], learns_logits)] * 4


def flops_of(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def test_the_flop_counter_sees_the_products():
    u, weight = torch.randn(6, 5, 4, requires_grad=True), torch.randn(5, 3, 2, 4, requires_grad=True)
    votes = flops_of(lambda: torch.einsum("ijed,bid->bije", weight, u))
    contraction = votes // 4
    assert flops_of(lambda: dynamic_routing(u, weight, 3)) == 3 * votes + 5 * contraction
    assert flops_of(lambda: dynamic_routing(u, weight, 3).sum().backward()) == 7 * votes + 14 * contraction
    assert flops_of(lambda: route_votes(torch.ones(6, 5, 3, 2), 3)) == 5 * contraction
    assert flops_of(lambda: agreement(u, weight, torch.ones(6, 3, 2))) == votes + contraction
    shared = flops_of(lambda: vote_transform(u, weight[:1], torch.ones(6, 5, 3)))
    assert flops_of(lambda: dynamic_routing(u, weight[:1], 1)) == shared
