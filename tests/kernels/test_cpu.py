"""What only the CPU kernels do: their fused batch mean, their long sums and their floating-point mode."""

import platform
from dataclasses import replace
from functools import partial

import pytest
import torch
from routing_cases import Case, assert_accurate, random_case

from hcapsnet_ext import agreement, dynamic_routing, squash, vote_transform
from hcapsnet_ext.runtime import binary

each_build = pytest.mark.parametrize("path", ["baseline", "avx2", "avx512", "wide-lanes"], indirect=True)
MEAN = {"batch_mean": True}
SUBNORMAL = 1e-39


@pytest.fixture
def three_threads(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)


@each_build
@pytest.mark.parametrize(
    "case",
    [
        Case((70, 43, 8, 3, 16), 3, options=MEAN),
        Case((1, 9, 8, 3, 16), 3, options=MEAN),
        Case((2, 45, 8, 3, 16), 3, options=MEAN),  # with the inputs in the lanes, as are the next two
        Case((3, 46, 5, 4, 7), 3, options={**MEAN, "softmax_over": "inputs"}),
        Case((17, 47, 8, 3, 16), 3, extras=("bias",), options={**MEAN, "leaky": True}),
        Case((5, 9, 5, 19, 3), 3, extras=("bias",), options={**MEAN, "leaky": True}),
        Case((35, 11, 8, 18, 4), 3, options={**MEAN, "softmax_over": "inputs"}),
        Case((17, 9, 8, 3, 16), 4, options={**MEAN, "detach": True}),
        Case((17, 9, 8, 3, 16), 3, extras=("bias",), options={**MEAN, "detach": True}),
        Case((5, 9, 8, 3, 16), 1, options=MEAN),
        Case((6, 9, 8, 3, 16), 3, extras=("input_mask",), options=MEAN),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_the_batch_mean_is_fused(path, case, dtype, monkeypatch):
    kernels, run = [], binary.run
    monkeypatch.setattr(binary, "run", lambda kernel, *more: kernels.append(kernel) or run(kernel, *more))
    assert_accurate(case.run, case.tensors(dtype))
    assert kernels == ["route", "route"]


@each_build
@pytest.mark.parametrize("batch", [1, 2])
def test_the_batch_mean_of_few_samples_in_inference(path, batch):
    case = Case((batch, 150, 8, 3, 16), options=MEAN)  # Only some of the votes are stored.
    tensors = case.tensors(torch.float32)
    assert torch.equal(case.forward(tensors)[0], case.run(tensors)["v"])


def test_vmap_takes_a_mean_for_each_batch():
    tensors = Case((6, 9, 8, 3, 16)).tensors()
    route = partial(dynamic_routing, weight=tensors["weight"], batch_mean=True)
    batches = tensors["u"].unflatten(0, (2, 3))
    expected = torch.stack([route(batch, backend="reference") for batch in batches])
    torch.testing.assert_close(torch.vmap(partial(route, backend="native"))(batches), expected)


@each_build
@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        (Case((5, 3, 21, 3, 70), 3, extras=("input_mask",)), torch.float32),  # the most votes that are kept
        (Case((6, 3, 21, 3, 70), 3), torch.float32),
        (Case((1, 150, 70, 2, 23), 3), torch.float32),  # matrices that are transposed in slices
        (Case((33, 48, 40, 2, 30), 2), torch.float32),  # the same after whole tiles
        (Case((33, 48, 40, 2, 30), 2, options={"similarity": "cosine"}), torch.float32),  # and on the blocks
        (Case((2, 32, 128, 2, 9), 2, options={"similarity": "cosine"}), torch.float64),
        (Case((32, 1, 128, 1, 3), 2, options={"detach": True}), torch.float16),
        (Case((2, 1100, 3, 2, 3), 2, "votes"), torch.float32),  # several chains of inputs
        (Case((300, 5, 16, 3, 5), 2, "per-output"), torch.float32),  # grad_weight in slices of the batch
        (Case((150, 5, 16, 3, 5), 2, "one-matrix", ("input_mask",)), torch.float32),
        (Case((20, 1, 5, 3, 4), 3, "per-output", ("logits",)), torch.float32),  # which is dense
        (Case((3, 5, 4, 35, 18), 3, "per-output", ("bias", "output_mask")), torch.bfloat16),
        (Case((400, 70, 2, 2, 2), 3), torch.bfloat16),  # tiles that share the widening of their weights
    ],
    ids=str,
)
def test_the_edges_of_the_plans(path, case, dtype):
    assert_accurate(case.run, case.tensors(dtype))


@pytest.mark.slow
@each_build
@pytest.mark.parametrize("seed", range(300, 330))
def test_samples_that_do_not_fill_a_tile(path, seed):
    """Alone or after whole tiles, they have their inputs in the lanes, if there are enough inputs."""
    case = random_case(seed)
    batch, inputs = (1, 2, 3, 17, 33, 35)[seed % 6], (16, 31, 45, 270, 61)[seed // 6 % 5]
    case = replace(case, sizes=(batch, inputs, *case.sizes[2:]), form="dense")
    dtype = (torch.float32, torch.float64, torch.float32, torch.bfloat16, torch.float16)[seed % 5]
    tensors = case.tensors(dtype)
    assert_accurate(case.run, tensors)
    assert torch.equal(case.forward(tensors)[0], case.run(tensors)["v"])  # inference keeps no state


@each_build
@pytest.mark.parametrize("batch", [1, 3, 33])
def test_padding_is_not_read_with_the_inputs_in_the_lanes(path, batch):
    case = Case((batch, 45, 8, 3, 16), extras=("input_mask", "logits"))
    tensors = case.tensors(torch.float32)
    tensors["input_mask"][-1, 20:] = False
    clean = case.run(tensors)
    tensors["u"][~tensors["input_mask"]] = tensors["logits"][~tensors["input_mask"]] = torch.nan
    for name, result in case.run(tensors).items():
        assert torch.equal(result, clean[name]), name


@pytest.mark.parametrize("batch", [3, 33, 200])
def test_the_blocks_give_the_same_bits_on_any_number_of_threads(three_threads, batch):
    tensors, runs = Case((batch, 75, 8, 3, 16)).tensors(torch.float32), []
    for threads in (1, 2, 7):
        torch.set_num_threads(threads)
        u, weight, x = leaves = [tensor.detach().requires_grad_() for tensor in tensors.values()]
        s = vote_transform(u, weight, agreement(u, weight, x, backend="native"), backend="native")
        runs.append(torch.cat([result.flatten() for result in (s, *torch.autograd.grad(s, leaves, x))]))
    assert torch.equal(runs[0], runs[1]) and torch.equal(runs[0], runs[2])


def survivors():
    """The share of subnormal numbers that a product on all of torch's threads leaves."""
    bits = torch.ones(2**18, dtype=torch.int32)
    return (bits.view(torch.float32) * 2).view(torch.int32).count_nonzero() / len(bits)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "aarch64", "arm64"), reason="has no such mode")
@pytest.mark.parametrize("form", ["dense", "per-output", "votes"])
@pytest.mark.parametrize("batch", [2, 200])
def test_subnormal_numbers_count_as_zeros(three_threads, form, batch):
    case = Case((batch, 70, 8, 3, 16), form=form, options={"activation": None})
    tensors = case.tensors(torch.float32)
    for name, results in (("u", ["v"]), ("grad_v", ["grad_u", "grad_weight"][: 1 + (form != "votes")])):
        tiny = {**tensors, name: tensors[name] * SUBNORMAL}
        native, plain = case.run(tiny), case.run(tiny, "reference")
        for result in results:
            assert plain[result].any() and not native[result].any(), result


def test_every_thread_keeps_its_floating_point_mode(three_threads, request):
    case = Case((200, 70, 8, 3, 16))
    tensors = case.tensors(torch.float32)
    case.run(tensors)
    squash(tensors["grad_v"][:1], backend="native")  # too small to leave the calling thread
    assert survivors() == 1

    request.addfinalizer(partial(torch.set_flush_denormal, False))
    if torch.set_flush_denormal(True):
        before = survivors()
        case.run(tensors)
        assert survivors() == before < 1


@pytest.mark.parametrize("batch", [5, 257])  # the larger puts the shared couplings into the weight
@pytest.mark.parametrize("form", ["dense", "per-output"])
def test_the_batch_mean_with_a_returned_coupling(batch, form):
    case = Case((batch, 9, 8, 3, 16), form=form, options={**MEAN, "return_coupling": True})
    assert_accurate(case.run, case.tensors(torch.float32))
