"""Real sizes, memory, and the limits of grids and indices."""

import os
from types import SimpleNamespace

import host_shim
import pytest
import torch
from routing_cases import Case, assert_accurate

from hcapsnet_ext import dynamic_routing
from hcapsnet_ext.runtime import binary

pytestmark = pytest.mark.slow

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LARGE_DEVICES = [
    pytest.param(
        "cpu",
        marks=pytest.mark.skipif(
            not os.environ.get("HCAPSNET_TEST_LARGE"), reason="needs 20 GB; set HCAPSNET_TEST_LARGE=1"
        ),
    ),
    pytest.param("cuda", marks=pytest.mark.gpu(gigabytes=30)),
]
MANY_OUTPUTS = (128, 3872, 8, 196, 16)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "case",
    [Case((32, 1152, 8, 10, 16), 3), Case((16, 256, 8, 100, 16), 2), Case((260_000, 8, 2, 2, 2), 2)],
    ids=str,
)
def test_real_sizes(device, case):
    assert_accurate(case.run, case.tensors(torch.float32, device))


def planned_bytes(monkeypatch, sizes, iterations, form="dense"):
    """Run the CUDA launch planning without its kernels, and return the state plus the largest workspace."""
    host_shim.use_cuda_sources(monkeypatch, executes=False)
    requests, route_cuda = [], host_shim.module().route_cuda

    def record(kernel, problem, device, allocate):
        def allocate_nothing(size):
            requests.append(problem.state_bytes + size)
            return SimpleNamespace(data_ptr=lambda: 1 << 40)

        route_cuda(problem, 0, 0, allocate_nothing)

    monkeypatch.setattr(binary, "run", record)
    batch, inputs, in_dim, outputs, out_dim = sizes
    # Tensors that are never touched take no memory.
    u = torch.empty(batch, inputs, in_dim, requires_grad=True)
    weight = torch.empty(
        inputs if form == "dense" else 1, outputs, out_dim, in_dim, requires_grad=form == "dense"
    )
    v = dynamic_routing(u, weight, iterations, backend="native")
    torch.autograd.grad(v, [tensor for tensor in (u, weight) if tensor.requires_grad], torch.empty_like(v))
    assert len(requests) == 2 and host_shim.configure() >= 2
    return max(requests)


@pytest.mark.parametrize("form", ["dense", "per-output"])
@pytest.mark.parametrize(
    "sizes", [(260_000, 8, 8, 8, 16), (1, 300_000, 8, 2, 16), (2, 2, 8, 300_000, 16)], ids=str
)
def test_no_grid_limit_is_exceeded(monkeypatch, sizes, form):
    planned_bytes(
        monkeypatch, sizes, 3, form
    )  # asserts that both passes launch; the shim refuses a large grid


LISTED = [
    ((32, 2304, 8, 10, 16), 2),
    ((512, 2304, 8, 10, 16), 2),
    ((32, 256, 8, 100, 16), 2),
    ((32, 1024, 8, 38, 16), 2),
    ((128, 1152, 8, 10, 16), 3),
    ((128, 2048, 8, 100, 16), 3),
    (MANY_OUTPUTS, 3),
]


@pytest.mark.parametrize(("sizes", "iterations"), LISTED, ids=str)
def test_cuda_plans_stay_within_the_memory_bound(monkeypatch, sizes, iterations):
    batch, inputs, _, outputs, out_dim = sizes
    votes_bytes = 4 * batch * inputs * outputs * out_dim
    assert planned_bytes(monkeypatch, sizes, iterations) <= min(0.4 * votes_bytes, 2.5e9)


@pytest.mark.parametrize("device", LARGE_DEVICES)
def test_training_where_the_votes_take_six_gigabytes(device, monkeypatch):
    case, requests, run = Case(MANY_OUTPUTS), [], binary.run

    def record(kernel, problem, index, allocate):
        run(
            kernel, problem, index, lambda size: requests.append(problem.state_bytes + size) or allocate(size)
        )

    monkeypatch.setattr(binary, "run", record)
    tensors = case.tensors(torch.float32, device)
    whole = case.run(tensors)
    assert max(requests) < 2.5e9
    last = case.run({**tensors, "u": tensors["u"][-1:], "grad_v": tensors["grad_v"][-1:]}, "reference")
    for name in ("v", "grad_u"):
        assert (whole[name][-1:] - last[name]).norm() < 1e-4 * last[name].norm(), name


@pytest.mark.parametrize("device", LARGE_DEVICES)
@pytest.mark.parametrize("form", ["dense", "per-output"])
def test_more_than_two_billion_couplings(device, form):
    case = Case((2080, 1024, 2, 1024, 2), 2, form)
    tensors = case.tensors(torch.float32, device)
    # Only the last samples, whose couplings lie past 2^31, have a gradient.
    tensors["grad_v"][:-3] = 0
    whole = case.run(tensors)
    tail = {**tensors, "u": tensors["u"][-3:], "grad_v": tensors["grad_v"][-3:]}
    native = {name: value if name == "grad_weight" else value[-3:] for name, value in whole.items()}
    assert_accurate(lambda given, backend: native if backend == "native" else case.run(given, backend), tail)
