"""The ways in which other routing layers go wrong: zeros, overflow, padding, NaN, strides and batch size."""

from dataclasses import replace

import pytest
import torch
from routing_cases import Case, assert_accurate

from hcapsnet_ext import dynamic_routing, route_votes, squash

SIZES = (5, 9, 8, 3, 16)
# One case for each way through the kernels.
KINDS = [
    Case(SIZES),
    Case((2, *SIZES[1:])),
    Case(SIZES, options={"softmax_over": "inputs"}),
    Case(SIZES, form="per-output"),
    Case(SIZES, form="votes"),
]
each_kind = pytest.mark.parametrize("case", KINDS, ids=str)


def with_options(case, *extras, **options):
    return replace(case, extras=extras, options={**case.options, **options})


def assert_same(results, expected):
    for name, value in expected.items():
        assert torch.equal(results[name], value), name


@each_kind
@pytest.mark.parametrize("options", [{}, {"eps": 0.0}, {"eps": 0.0, "activation": "exponential"}], ids=str)
def test_zero_capsules(path, case, options):
    case = with_options(case, **options)
    tensors = case.tensors(torch.float32, path.device)
    tensors["u"][0] = 0
    assert_accurate(case.run, tensors)
    assert not case.run(tensors)["v"][0].any()


@pytest.mark.parametrize(("activation", "slope"), [("squash", 0), ("exponential", 1)])
def test_squash_at_zero_has_the_right_slope(path, activation, slope):
    s = torch.zeros(3, 8, device=path.device, requires_grad=True)
    v = squash(s, activation=activation, eps=0.0, backend="native")
    assert not v.any()
    assert torch.equal(torch.autograd.grad(v.sum(), s)[0], torch.full_like(s, slope))


@each_kind
def test_float16_with_long_vectors(path, case):
    case = replace(case, iterations=1)
    tensors = case.tensors(torch.float16, path.device)
    tensors["u"] *= 1000
    assert with_options(case, activation=None).forward(tensors)[0].float().norm(dim=-1).min() > 256
    assert_accurate(case.run, tensors)


@each_kind
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_logits_in_the_thousands(path, case, dtype):
    given = with_options(case, "logits", leaky=True, return_coupling=True)
    tensors = given.tensors(dtype, path.device)
    tensors["logits"] *= 4000
    assert_accurate(given.run, tensors)

    # Here the agreement itself makes the logits that large.
    tensors = case.tensors(dtype, path.device)
    tensors["u"] *= 4000
    assert_accurate(case.run, tensors)


def test_squash_of_long_float16_vectors(path):
    s = torch.full((2, 16), 60000, dtype=torch.float16, device=path.device)
    assert torch.equal(squash(s, backend="native"), torch.full_like(s, 0.25))


@pytest.mark.parametrize("form", ["dense", "per-output", "votes"])
def test_a_sample_is_the_same_in_any_batch(path, form):
    case = Case((35, *SIZES[1:]), form=form)
    tensors = case.tensors(torch.float32, path.device)
    whole = case.run(tensors)
    for part in (slice(0, 1), slice(7, 9), slice(32, 35)):
        alone = case.run({**tensors, "u": tensors["u"][part], "grad_v": tensors["grad_v"][part]})
        for name in ("v", "grad_u"):
            torch.testing.assert_close(alone[name], whole[name][part])


@pytest.mark.parametrize("batch", [(0,), (1,), (), (2, 1, 3), (2, 0)], ids=str)
@pytest.mark.parametrize("outputs", [1, 3])
def test_axes_are_kept(path, batch, outputs):
    case = Case((1, 4, 8, outputs, 16), extras=("bias",), options={"return_coupling": True})
    tensors = case.tensors(torch.float32, path.device)
    generator = torch.Generator().manual_seed(0)
    for name in ("u", "grad_v", "grad_coupling"):
        tensors[name] = torch.randn(*batch, *tensors[name].shape[1:], generator=generator).to(path.device)
    results = case.run(tensors)
    assert results["v"].shape == (*batch, outputs, 16)
    assert results["coupling"].shape == (*batch, 4, outputs)
    assert_accurate(case.run, tensors)


@each_kind
@pytest.mark.parametrize("junk", [float("nan"), float("inf"), 1e30])
def test_padding_has_no_effect(path, case, junk):
    case = with_options(case, "input_mask", "logits", return_coupling=True)
    tensors = case.tensors(torch.float32, path.device)
    padding = ~tensors["input_mask"]
    assert padding.any()
    clean = case.run(tensors)
    tensors["u"][padding] = tensors["logits"][padding] = junk
    assert_same(case.run(tensors), clean)
    for name in ("grad_u", "grad_logits", "coupling"):
        assert not clean[name][padding].any(), name


@each_kind
@pytest.mark.parametrize("extras", [(), ("bias",)], ids=str)
def test_a_fully_padded_row(path, case, extras):
    case = with_options(case, "input_mask", *extras)
    tensors = case.tensors(torch.float32, path.device)
    tensors["input_mask"][1] = False
    v = case.run(tensors)["v"][1]
    if extras:
        torch.testing.assert_close(v, squash(tensors["bias"], backend="reference"))
    else:
        assert not v.any()
    assert_accurate(case.run, tensors)


@each_kind
def test_a_sample_without_outputs(path, case):
    case = with_options(case, "output_mask", "bias")
    tensors = case.tensors(torch.float32, path.device)
    tensors["output_mask"][1] = False
    results = case.run(tensors)
    assert not results["v"][1].any() and not results["grad_u"][1].any()
    assert_accurate(case.run, tensors)


@each_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_nan_stays_in_its_sample(path, case, dtype):
    tensors = case.tensors(dtype, path.device)
    clean = case.run(tensors)
    # All bits set: the NaN that rounding by addition turns into a number.
    tensors["u"].view(torch.int32 if dtype == torch.float32 else torch.int16)[1, 2, 0] = -1
    results = case.run(tensors)
    others = torch.arange(len(results["v"]), device=path.device) != 1
    assert results["v"][1].isnan().all()
    for name in ("v", "grad_u"):
        assert torch.equal(results[name][others], clean[name][others]), name


def transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def sliced(tensor):
    return tensor.repeat_interleave(2, dim=-1)[..., ::2]


def misaligned(tensor):
    return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view_as(tensor)


@pytest.mark.slow
@each_kind
@pytest.mark.parametrize("layout", [transposed, sliced, misaligned])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_any_memory_layout(path, case, layout, dtype):
    case = with_options(case, "bias", "logits", "input_mask", "output_mask", return_coupling=True)
    tensors = case.tensors(dtype, path.device)
    assert_same(case.run({name: layout(tensor) for name, tensor in tensors.items()}), case.run(tensors))


def test_expanded_tensors(path):
    tensors = Case(SIZES).tensors(torch.float32, path.device)

    def run(tensors, backend):
        u, weight = tensors["u"][:1].requires_grad_(), tensors["weight"][:1].requires_grad_()
        v = dynamic_routing(u.expand(5, -1, -1), weight.expand(9, -1, -1, -1), backend=backend)
        grad_u, grad_weight = torch.autograd.grad(v.sum(), (u, weight))  # which expands a scalar for grad_v
        return {"v": v.detach(), "grad_u": grad_u, "grad_weight": grad_weight}

    assert_accurate(run, tensors)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_converted_exactly(path, dtype):
    """With one vote and no activation the result is the vote plus the bias, rounded once."""
    bits = torch.arange(-(2**15), 2**15, 7 if path.is_emulated else 1)
    values = bits[: len(bits) // 128 * 128].to(path.device, torch.int16).view(dtype).view(-1, 1, 1, 128)
    for bias in (0.0, 3.3e-8, 1 + 2.0**-11, 17.0):
        added = torch.full((1, 128), bias, device=path.device)
        result = route_votes(values, 1, bias=added, activation=None, backend="native")
        expected = (values[:, 0].float() + added).to(dtype)
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
