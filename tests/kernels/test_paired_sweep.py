"""The sweep of two CUDA kernels, whose softmax spans several blocks of outputs."""

import host_shim
import pytest
import torch
from routing_cases import Case, assert_accurate

from hcapsnet_ext import plans

pytestmark = pytest.mark.slow

on_gpus = pytest.mark.parametrize(
    "path", ["shim-reversed", "shim-t4", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
CASE = Case((3, 6, 8, 23, 16), 2)


@on_gpus
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("in_dim", [8, 12])
def test_each_arithmetic(path, dtype, in_dim):
    case = Case((3, 5, in_dim, 23, 9), 2)
    tensors = case.tensors(dtype, path.device)
    names = [name for name in plans.candidates(lambda: case.forward(tensors)) if name.endswith("fused")]
    assert names
    for name in names:
        with plans.forced(name):
            assert_accurate(case.run, tensors)


@on_gpus
@pytest.mark.parametrize(
    "case",
    [
        Case((2, 130, 8, 17, 4), 2),  # on a small chip, a block fills its tables several times
        Case((34, 5, 8, 45, 16), 3, options={"leaky": True}),  # two tiles, and three or more blocks in a row
        Case((2, 2, 8, 256, 4), 2),  # the most outputs
        Case((3, 6, 8, 23, 16), 3, options={"return_coupling": True}),
        Case((3, 6, 8, 23, 16), 3, extras=("bias",), options={"detach": True}),
    ],
    ids=str,
)
def test_shapes_and_options(path, case):
    assert_accurate(case.run, case.tensors(torch.float32, path.device))


@on_gpus
@pytest.mark.parametrize("scale", [4e3, 1e12])
def test_huge_agreements(path, scale):
    """A coupling of 1 stays exact only if both kernels get the same agreement, to the bit."""
    tensors = CASE.tensors(torch.float32, path.device)
    tensors["u"] *= scale
    assert_accurate(CASE.run, tensors)


@on_gpus
def test_nan_stays_in_its_sample(path):
    tensors = CASE.tensors(torch.float32, path.device)
    clean = CASE.run(tensors)
    tensors["u"][0, 2, 0] = torch.nan
    results = CASE.run(tensors)
    assert results["v"][0].isnan().all()
    for name in ("v", "grad_u"):
        assert torch.equal(results[name][1:], clean[name][1:]), name


@pytest.mark.parametrize("gpu", ["H100", "T4"])
@pytest.mark.parametrize(("outputs", "kernels"), [(16, 1), (17, 2), (256, 2), (257, 3)])
def test_the_kernels_in_a_sweep(monkeypatch, gpu, outputs, kernels):
    host_shim.use_cuda_sources(monkeypatch, gpu=gpu, executes=False)
    launches = []
    for iterations in (2, 3):
        case = Case((2, 3, 8, outputs, 16), iterations)
        case.run(case.tensors(torch.float32))
        launches.append(host_shim.configure(gpu, executes=False))
    # An iteration is a sweep and an activation in each pass.
    assert launches[1] - launches[0] == 2 * (kernels + 1)
