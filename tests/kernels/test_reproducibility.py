"""The same inputs give the same bits, however the work is scheduled."""

from functools import partial

import host_shim
import pytest
import torch
from routing_cases import Case

CASES = [
    Case((70, 75, 8, 3, 16), 2, extras=("bias",)),
    Case((2, 400, 8, 10, 16), 2),
    Case((33, 20, 12, 5, 20), 2, extras=("logits",), options={"softmax_over": "inputs"}),
    Case((600, 4, 4, 2, 4), 2),
    Case((24, 30, 24, 4, 20), 2, "per-output", ("input_mask",)),
    Case((70, 75, 8, 3, 16), 3, options={"batch_mean": True}),
]


def assert_identical(runs):
    for other in runs[1:]:
        for name, value in runs[0].items():
            assert torch.equal(other[name], value), name


@pytest.mark.parametrize("case", [*CASES, Case((35, 300, 8, 10, 16))], ids=str)
def test_any_number_of_cpu_threads(case, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    tensors, runs = case.tensors(torch.float32), []
    for threads in (1, 2, 2, 3, 7):
        torch.set_num_threads(threads)
        runs.append(case.run(tensors))
    assert_identical(runs)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES[::2], ids=str)
def test_any_order_of_blocks_and_warps(case, monkeypatch):
    tensors, runs = case.tensors(torch.float32), []
    for reverse in (False, True):
        host_shim.use_cuda_sources(monkeypatch, reverse=reverse)
        runs.append(case.run(tensors))
    assert_identical(runs)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*CASES, Case((128, 1152, 8, 10, 16)), Case((32, 256, 8, 100, 16))], ids=str)
def test_repeats_on_a_gpu(case):
    tensors = case.tensors(torch.float32, "cuda")
    assert_identical([case.run(tensors) for _ in range(20)])
