"""Every plan of the CUDA kernels against the float64 reference, on each kind of GPU."""

import itertools

import host_shim
import pytest
import torch
from routing_cases import Case, assert_accurate

from hcapsnet_ext import plans

pytestmark = pytest.mark.slow

CASES = [
    Case((37, 21, 8, 10, 16), 3),
    Case((18, 7, 12, 5, 9), 2, options={"leaky": True}),
    Case((3, 5, 8, 3, 36), 6, extras=("logits", "input_mask")),  # several launches of the gradients
    Case((2, 37, 10, 5, 7), 3, "per-output", ("bias", "input_mask"), {"softmax_over": "inputs"}),
    Case(
        (2, 50, 8, 3, 8),
        2,
        "one-matrix",
        ("input_mask",),
        {"mask_after_softmax": True, "return_coupling": True},
    ),
    Case((3, 35, 6, 9, 6), 3, "votes", ("logits", "output_mask")),
]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
on_gpus = pytest.mark.parametrize(
    "path", ["shim-reversed", "shim-t4", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


@on_gpus
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_plan(path, case, dtype):
    if path.is_emulated and case.form != "dense":  # a chip that a few samples cannot fill
        host_shim.configure("T4" if path.name == "shim-t4" else "H100", reverse=path.name != "shim-t4")
    tensors = case.tensors(dtype, path.device)
    names = plans.candidates(lambda: case.forward(tensors))
    assert len(names) > 1 or dtype == torch.float64
    for name in names:
        with plans.forced(name):
            assert_accurate(case.run, tensors)


@on_gpus
@pytest.mark.parametrize("batch", [5, 37])
def test_each_plan_with_float32_weights_in_half_precision(path, batch):
    case = Case((batch, 6, 8, 3, 16), 2)
    tensors = case.tensors(torch.float32, path.device)
    tensors["u"] = tensors["u"].bfloat16()
    for name in plans.candidates(lambda: case.forward(tensors)):
        with plans.forced(name):
            assert_accurate(case.run, tensors)


@on_gpus
@pytest.mark.parametrize("case", [Case((5, 6, 8, 3, 16)), CASES[3]], ids=str)
def test_any_backward_plan_follows_any_forward_plan(path, case):
    if path.is_emulated and case.form != "dense":
        host_shim.configure()
    tensors = case.tensors(torch.float32, path.device)
    names = plans.candidates(lambda: case.forward(tensors))
    for forward, backward in itertools.permutations([name for name in names if "large" not in name], 2):

        def run(tensors, backend, forward=forward, backward=backward):
            leaves = {name: tensors[name].detach().requires_grad_() for name in ("u", "weight")}
            with plans.forced(forward):
                (v,) = case.forward({**tensors, **leaves}, backend)
            with plans.forced(backward):
                return dict(
                    zip(leaves, torch.autograd.grad(v, list(leaves.values()), tensors["grad_v"]), strict=True)
                )

        assert_accurate(run, tensors)


@pytest.mark.parametrize(
    ("gpu", "case", "dtype", "default"),
    [
        ("H100", Case((128, 1152, 8, 10, 16), 3), torch.float32, "3xtf32-fused-large"),
        ("A100", Case((32, 256, 8, 100, 16), 2), torch.float32, "3xtf32-fused"),
        ("RTX 4090", Case((32, 64, 8, 10, 16), 2), torch.float32, "float32-fused"),
        ("RTX 4090", Case((32, 64, 8, 10, 16), 2), torch.float16, "float16-fused"),
        ("T4", Case((32, 64, 8, 10, 16), 2), torch.bfloat16, "float32-fused-large"),
        ("H100", Case((8, 1152, 8, 10, 16), 3, "per-output"), torch.float32, "spread"),
        ("H100", Case((140, 1152, 8, 10, 16), 3, "per-output"), torch.float32, "whole"),
    ],
    ids=str,
)
def test_the_default(monkeypatch, gpu, case, dtype, default):
    host_shim.use_cuda_sources(monkeypatch, gpu=gpu, executes=False)
    tensors = case.tensors(dtype)
    assert plans.candidates(lambda: case.forward(tensors))[0] == default


@pytest.mark.parametrize("gpu", host_shim.GPUS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_plan_stays_within_a_gpus_limits(monkeypatch, gpu, dtype):
    """The shim refuses a launch with too many threads or too much shared memory."""
    host_shim.use_cuda_sources(monkeypatch, gpu=gpu, executes=False)
    for sizes, form in [
        ((2, 3, 8, 16, 16), "dense"),
        ((2, 3, 9, 8, 16), "dense"),
        ((2, 3, 8, 10, 128), "dense"),
        ((2, 3, 8, 20, 16), "dense"),
        ((2, 3, 9, 64, 16), "dense"),
        ((2, 3, 8, 240, 16), "dense"),
        ((1, 900, 128, 2, 4), "per-output"),
    ]:
        case = Case(sizes, 6, form)
        tensors = case.tensors(dtype)
        for name in plans.candidates(lambda: case.forward(tensors)):  # noqa: B023
            with plans.forced(name):
                case.run(tensors)
        assert host_shim.configure(gpu, executes=False) > 0


def test_a_plan_that_cannot_run_is_refused(monkeypatch):
    host_shim.use_cuda_sources(monkeypatch, gpu="T4")
    with (
        plans.forced("tf32"),
        pytest.raises(ValueError, match="no plan 'tf32' on this GPU, only float32-fused"),
    ):
        CASES[0].run(CASES[0].tensors(torch.float32))


def test_a_cpu_has_no_plans():
    tensors = CASES[0].tensors(torch.float32)
    assert plans.candidates(lambda: CASES[0].forward(tensors)) == []
