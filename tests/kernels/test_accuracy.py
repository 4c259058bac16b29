"""Outputs and every gradient against the float64 reference."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from routing_cases import DIFFERENTIABLE, FORMS, Case, assert_accurate, random_case

from hcapsnet_ext import squash

TF32_ROUNDING = 2.0**-10
EVERY_EXTRA = ("bias", "logits", "input_mask", "output_mask")

AWKWARD = [
    Case((32, 24, 8, 10, 16), 2),  # whole tiles, fused
    Case((33, 37, 8, 3, 16), 3),
    Case((1, 70, 8, 2, 16), 3),
    Case((2, 16, 3, 1, 1), 5, extras=EVERY_EXTRA, options={"mask_after_softmax": True}),
    Case((2, 17, 8, 2, 64), 2),  # votes that set the size of the state
    Case((3, 1, 8, 4, 16), 3),
    Case((5, 9, 8, 1, 16), 3),
    Case((3, 5, 1, 3, 1), 2),
    Case((4, 11, 5, 4, 11), 1),
    Case((3, 6, 4, 3, 4), 9),
    Case((2, 9, 8, 16, 16), 2),  # the widest fused block
    Case((17, 6, 8, 17, 16), 3),  # one more column, which takes a pair of kernels
    Case((3, 7, 20, 4, 40), 3),  # several steps of d and slices of e
    Case((2, 5, 9, 7, 33), 2),
    Case((3, 3, 64, 2, 64), 2),
    Case((3, 2, 128, 3, 128), 2),
    Case((3, 2, 2, 1100, 3), 2),
    Case((3, 700, 4, 2, 4), 2),
    Case((530, 3, 4, 2, 4), 2),  # grad_weight in several runs of the batch
    Case((3, 150, 4, 2, 4), 3, options={"softmax_over": "inputs"}),
    Case((3, 9, 8, 3, 16), 1, options={"return_coupling": True}),
    Case((3, 9, 8, 3, 16), 3, options={"return_coupling": True, "leaky": True}),
    Case((3, 9, 8, 3, 16), 3, extras=("bias",), options={"detach": True}),
    Case((3, 9, 8, 3, 16), 4, options={"detach": True}),
    Case((17, 30, 8, 3, 16), 4, extras=("bias", "logits"), options={"accumulate": False}),
    Case((3, 9, 8, 3, 16), 4, "per-output", options={"accumulate": False, "return_coupling": True}),
    Case((3, 50, 64, 4, 64), 3, "one-matrix", ("input_mask",), {"detach": True, "softmax_over": "inputs"}),
    Case((2, 3, 128, 2, 128), 2, "per-output"),
    Case((2, 600, 8, 3, 16), 3, "per-output"),
    Case((2, 3, 4, 600, 5), 2, "votes"),
    Case((1, 1, 1, 1, 1), 2, "votes"),
]


@pytest.mark.slow
@pytest.mark.parametrize("case", AWKWARD, ids=str)
def test_awkward_shapes(path, case):
    assert_accurate(case.run, case.tensors(torch.float32, path.device))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_random_shapes_and_options(path, seed):
    case = random_case(seed)
    dtype = (torch.float32, torch.float64, torch.float32, torch.bfloat16, torch.float16)[seed % 5]
    assert_accurate(case.run, case.tensors(dtype, path.device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize(
    "sizes", [(18, 9, 8, 3, 16), (33, 9, 20, 10, 16), (3, 5, 12, 9, 20), (270, 2, 4, 2, 4)], ids=str
)
def test_each_dtype(path, dtype, sizes):
    case = Case(sizes)
    assert_accurate(case.run, case.tensors(dtype, path.device))


@pytest.mark.parametrize("form", FORMS)
def test_half_inputs_with_float32_parameters(path, form):
    case = Case((5, 9, 8, 3, 16), form=form, extras=("bias", "logits"))
    tensors = case.tensors(torch.float32, path.device)
    assert_accurate(case.run, {**tensors, "u": tensors["u"].bfloat16()})


def test_tf32_is_used_only_when_allowed(path, request):
    case = Case((18, 9, 8, 3, 16))
    tensors = case.tensors(torch.float32, path.device)
    strict = case.run(tensors)
    matmul, before = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", before))
    matmul.fp32_precision = "tf32"
    assert_accurate(case.run, tensors, TF32_ROUNDING)
    assert torch.equal(case.run(tensors)["v"], strict["v"]) != path.has_tensor_cores


@pytest.mark.parametrize("form", ["dense", "per-output"])
@pytest.mark.parametrize("detach", [False, True])
def test_each_gradient_alone_is_the_same(path, form, detach):
    case = Case((3, 9, 8, 3, 16), form=form, extras=EVERY_EXTRA, options={"detach": detach})
    tensors = case.tensors(torch.float32, path.device)
    together = case.run(tensors)
    for name in DIFFERENTIABLE:
        assert torch.equal(case.run(tensors, wanted=[name])["grad_" + name], together["grad_" + name]), name


@pytest.mark.parametrize("seed", range(100, 116))
def test_inference_equals_training(path, seed):
    case = random_case(seed)
    tensors = case.tensors(torch.float32, path.device)
    trained = case.run(tensors)
    with torch.no_grad():
        for name, output in zip(("v", "coupling"), case.forward(tensors), strict=False):
            assert torch.equal(output, trained[name])


@pytest.mark.parametrize(
    "case",
    [
        Case((2, 3, 2, 2, 3)),
        Case((2, 3, 2, 2, 2), 2, extras=EVERY_EXTRA, options={"return_coupling": True, "leaky": True}),
        Case(
            (2, 3, 2, 2, 2),
            3,
            "per-output",
            ("bias",),
            {"softmax_over": "inputs", "activation": "exponential"},
        ),
        Case((2, 3, 2, 2, 2), 2, "votes", ("input_mask",), {"mask_after_softmax": True}),
    ],
    ids=str,
)
def test_gradcheck(path, case):
    tensors = case.tensors(torch.float64, path.device)
    names = [name for name in DIFFERENTIABLE if name in tensors]
    assert torch.autograd.gradcheck(
        lambda *inputs: case.forward({**tensors, **dict(zip(names, inputs, strict=True))}),
        [tensors[name].requires_grad_() for name in names],
        fast_mode=path.is_emulated,
    )


def test_the_authors_layer(path):
    known = np.load(Path(__file__).parents[1] / "support" / "known_answers" / "hcapsnet-authors.npz")
    options = json.loads(str(known["options"]))
    case = Case((), options.pop("iterations"), options=options)
    results = case.run(
        {name: torch.from_numpy(known[name]).to(path.device) for name in ("u", "weight", "grad_v")}
    )
    for name, result in results.items():
        torch.testing.assert_close(result.cpu(), torch.from_numpy(known[name]), rtol=1e-10, atol=1e-13)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("shape", "dim", "options"),
    [
        ((3, 45, 8), -1, {}),
        ((5, 3), -1, {"eps": 0.0, "squash_k": 0.5}),
        ((2, 150), -1, {"activation": "exponential"}),
        ((2, 7, 3), 1, {"squash_k": 0.0}),
    ],
    ids=str,
)
def test_squash(path, dtype, shape, dim, options):
    def run(tensors, backend):
        s = tensors["u"].detach().requires_grad_()
        v = squash(s, dim, **options, backend=backend)
        return {"v": v.detach(), "grad_s": torch.autograd.grad(v, s, tensors["grad_v"])[0]}

    s, grad_v = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)).to(path.device, dtype)
    assert_accurate(run, {"u": s / shape[dim] ** 0.5, "grad_v": grad_v})


def test_the_rule_rejects_small_errors_and_nan():
    case = Case((4, 9, 8, 3, 16))
    for factor in (1 + 2e-5, float("nan")):

        def run(tensors, backend, factor=factor):
            results = case.run(tensors, "reference")
            return {**results, "grad_u": results["grad_u"] * factor} if backend == "native" else results

        with pytest.raises(AssertionError, match="grad_u"):
            assert_accurate(run, case.tensors(torch.float32))
