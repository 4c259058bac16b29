"""The building blocks, and their first and second derivatives, against the float64 reference."""

import random

import pytest
import torch
from routing_cases import assert_accurate, random_case

from hcapsnet_ext import agreement, softmax_coupling, squared_vote_lengths, vote_transform

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
BLOCKS = [vote_transform, agreement, squared_vote_lengths]
each_block = pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.__name__)


def make(block, sizes, dtype, device, shared="", matrix_pose=False, plane_axes=3):
    """A block's tensors. With matrix poses, D and E both give P."""
    batch, inputs, in_dim, outputs, out_dim = sizes
    rows = in_dim if matrix_pose else 1
    shapes = {
        "u": (batch, inputs, rows * in_dim),
        "weight": (1 if "I" in shared else inputs, 1 if "J" in shared else outputs, out_dim, in_dim),
    }
    if block is vote_transform:
        shapes["c"] = (batch, inputs, outputs)[-plane_axes:]
    elif block is agreement:
        shapes["x"] = (batch, outputs, rows * out_dim)
    generator = torch.Generator().manual_seed(sum(sizes))
    drawn = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {name: (tensor / tensor.shape[-1] ** 0.25).to(device, dtype) for name, tensor in drawn.items()}


def waves(like):
    """An upstream gradient that every dtype holds exactly."""
    return (torch.arange(like.numel()).view(like.shape).sin() * 8).round().to(like) / 8


def with_gradients(function, order=1, wanted=None, **options):
    def run(tensors, backend):
        names = wanted or [name for name, tensor in tensors.items() if tensor.is_floating_point()]
        leaves = {name: tensors[name].detach().requires_grad_() for name in names}
        outputs = [function(**{**tensors, **leaves}, **options, backend=backend)]
        results = {"result": outputs[0].detach()}
        for level in range(1, order + 1):
            upstream = [waves(output) for output in outputs]
            outputs = torch.autograd.grad(
                outputs, list(leaves.values()), upstream, create_graph=level < order
            )
            results |= {
                "grad_" * level + name: grad.detach() for name, grad in zip(leaves, outputs, strict=True)
            }
        return results

    return run


@each_block
@pytest.mark.parametrize(
    "sizes",
    [
        (32, 8, 8, 10, 16),
        (35, 11, 8, 3, 16),
        (1, 37, 8, 2, 16),
        (2, 5, 20, 18, 33),
        (3, 2, 128, 2, 128),
        (3, 2, 1, 1, 1),
        (3, 300, 2, 2, 3),
        (300, 2, 3, 2, 2),
        (2, 2, 2, 300, 2),
    ],
    ids=str,
)
def test_awkward_shapes(path, block, sizes):
    assert_accurate(with_gradients(block), make(block, sizes, torch.float32, path.device))


@each_block
@pytest.mark.parametrize("path", ["baseline", "avx2", "avx512", "wide-lanes"], indirect=True)
@pytest.mark.parametrize(
    ("sizes", "dtype", "matrix_pose"),
    [
        ((3, 45, 8, 10, 16), torch.float32, False),
        ((33, 47, 5, 3, 19), torch.float32, False),
        ((33, 31, 4, 3, 4), torch.float32, True),
        ((2, 270, 3, 2, 3), torch.float64, True),
        ((17, 30, 8, 3, 16), torch.bfloat16, False),
    ],
    ids=str,
)
def test_samples_that_do_not_fill_a_cpu_tile(path, block, sizes, dtype, matrix_pose):
    tensors = make(block, sizes, dtype, path.device, matrix_pose=matrix_pose)
    assert_accurate(with_gradients(block, order=2, matrix_pose=matrix_pose), tensors)


@pytest.mark.parametrize("seed", range(36))
def test_random_shapes_and_weights(path, seed):
    pick, block, dtype = random.Random(seed), BLOCKS[seed % 3], DTYPES[seed // 3 % 4]
    sizes, matrix_pose = list(random_case(seed).sizes), pick.random() < 0.35
    if matrix_pose:
        sizes[2] = sizes[4] = pick.choice([2, 3, 4, 4, 6])
    shared = pick.choice(["", "", "", "I", "J", "IJ"])
    tensors = make(block, sizes, dtype, path.device, shared, matrix_pose, pick.choice([3, 3, 2]))
    assert_accurate(with_gradients(block, matrix_pose=matrix_pose), tensors)


@each_block
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("matrix_pose", [False, True])
def test_second_derivatives(path, block, dtype, matrix_pose):
    tensors = make(
        block, (5, 6, 4, 3, 4) if matrix_pose else (5, 6, 8, 3, 16), dtype, path.device, "", matrix_pose
    )
    assert_accurate(with_gradients(block, order=2, matrix_pose=matrix_pose), tensors)


@each_block
@pytest.mark.parametrize("side", [11, 12])
def test_large_poses(path, block, side):
    tensors = make(block, (3, 2, side, 2, side), torch.float32, path.device, matrix_pose=True)
    assert_accurate(with_gradients(block, matrix_pose=True), tensors)


@each_block
def test_half_inputs_with_float32_weights(path, block):
    tensors = make(block, (5, 9, 8, 3, 16), torch.bfloat16, path.device)
    assert_accurate(with_gradients(block), {**tensors, "weight": tensors["weight"].float()})


@each_block
def test_each_gradient_alone(path, block):
    tensors = make(block, (5, 9, 8, 3, 16), torch.float32, path.device)
    for name in tensors:
        assert_accurate(with_gradients(block, wanted=[name]), tensors)


@each_block
def test_nan_stays_in_its_sample(path, block):
    tensors = make(block, (5, 9, 8, 3, 16), torch.float32, path.device)
    clean = with_gradients(block)(tensors, "native")
    tensors["u"][1, 2, 0] = torch.nan
    results = with_gradients(block)(tensors, "native")
    assert results["result"][1].isnan().any()
    for name in ("result", "grad_u"):
        assert torch.equal(results[name][[0, 2, 3, 4]], clean[name][[0, 2, 3, 4]])


@each_block
def test_an_empty_batch(path, block):
    results = with_gradients(block)(make(block, (0, 9, 8, 3, 16), torch.float32, path.device), "native")
    assert len(results["result"]) == 0 and not results["grad_weight"].any()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("softmax_over", ["outputs", "inputs"])
@pytest.mark.parametrize(
    ("shape", "leaky", "masks"),
    [
        ((3, 37, 10), False, False),
        ((150, 2), True, False),
        ((2, 2, 5, 70), False, True),
        ((4, 3, 1), True, True),
    ],
    ids=str,
)
def test_softmax_coupling(path, dtype, softmax_over, shape, leaky, masks):
    generator = torch.Generator().manual_seed(0)
    tensors = {"u": (3 * torch.randn(shape, generator=generator)).to(path.device, dtype)}
    if masks:
        tensors["input_mask"] = (torch.rand(shape[:-1], generator=generator) < 0.7).to(path.device)
        tensors["output_mask"] = (torch.rand(*shape[:-2], shape[-1], generator=generator) < 0.7).to(
            path.device
        )
        tensors["input_mask"][0] = False
        tensors["u"][~tensors["input_mask"]] = torch.nan

    def couple(u, **options):
        return softmax_coupling(u, softmax_over=softmax_over, leaky=leaky, **options)

    assert_accurate(with_gradients(couple, order=2), tensors)


@pytest.mark.parametrize("seed", range(200, 224))
def test_dynamic_routing_on_the_blocks(path, seed):
    case = random_case(seed)
    if seed % 3:
        case.options["batch_mean"] = True
    if seed % 3 < 2:
        case.options["activation"] = lambda s: s / (1 + s.square().sum(-2, keepdim=True)).sqrt()
    assert_accurate(case.run, case.tensors(DTYPES[seed % 4], path.device))
