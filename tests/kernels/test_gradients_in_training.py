"""Each gradient of each layer and block, for a loss on each output alone, beside plain float32's.

Unlike `assert_accurate`, this allows nothing for the effect of rounding the inputs. Where a variance
collapses that effect is huge, and would excuse a wrong formula.
"""

import functools

import pytest
import torch
from layer_cases import EM_LAYERS, KINDS, SITUATIONS, fresh, on_backend

import hcapsnet_ext as ext

pytestmark = pytest.mark.slow

# One ill-conditioned output can make a whole error, so a single draw says little of its size.
DRAWS = 7
on_each_back_end = pytest.mark.parametrize(
    "path", ["avx2", "wide-lanes", "shim", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def results_by_loss(function, inputs, parameters=()):
    """Every output, and every gradient of a loss on that output alone."""
    leaves = {f"input {n}": x.detach().requires_grad_() for n, x in enumerate(inputs)}
    outputs = function(*leaves.values())
    leaves |= dict(parameters)
    results = {}
    for n, output in enumerate(outputs if isinstance(outputs, tuple) else (outputs,)):
        upstream = (torch.arange(output.numel()).sin() * 8).round().to(output).view(output.shape)
        gradients = torch.autograd.grad(
            output, list(leaves.values()), upstream, retain_graph=True, materialize_grads=True
        )
        results[f"output {n}"] = output.detach()
        results |= {f"{name} by output {n}": grad for name, grad in zip(leaves, gradients, strict=True)}
    return {name: result.cpu().double() for name, result in results.items()}


def layer_results(layer, inputs, backend, **to):
    layer = on_backend(layer, backend).to(**to)
    options = {} if isinstance(layer, (*EM_LAYERS, ext.ConvCapsules)) else {"return_coupling": True}
    return results_by_loss(
        functools.partial(layer, **options), [x.to(**to) for x in inputs], layer.named_parameters()
    )


def assert_as_accurate_as_plain(native, plain, exact):
    """Each argument lists the draws' results."""
    faults = []
    for name in exact[0]:
        errors, plain_errors = (
            torch.stack([(got[name] - right[name]).norm() for got, right in zip(draws, exact, strict=True)])
            for draws in (native, plain)
        )
        roundings = torch.finfo(torch.float32).eps * torch.stack([right[name].norm() for right in exact])
        plain_errors += roundings + torch.finfo(torch.float32).tiny
        typical, worst = (errors / plain_errors).median(), errors.max() / plain_errors.max()
        if not (typical <= 4 and worst <= 32):  # NaN fails too
            faults.append(
                f"{name}: typically {typical:.3g} times plain float32's error, at worst {worst:.3g}"
            )
    assert not faults, "\n".join(faults)


@functools.cache
def draws_with_answers(name, situation):
    cases = [situation(name, torch.Generator().manual_seed(seed)) for seed in range(DRAWS)]
    plain, exact = (
        [layer_results(*case, "reference", dtype=dtype) for case in cases]
        for dtype in (torch.float32, torch.float64)
    )
    return cases, plain, exact


@on_each_back_end
@pytest.mark.parametrize("situation", SITUATIONS)
@pytest.mark.parametrize("name", KINDS)
def test_a_layer_at_its_defaults(path, name, situation):
    cases, plain, exact = draws_with_answers(name, situation)
    native = [layer_results(*case, "native", device=path.device) for case in cases]
    assert_as_accurate_as_plain(native, plain, exact)


BLOCKS = {
    ext.vote_transform: [(3, 9, 8), (9, 5, 16, 8), (3, 9, 5)],
    ext.agreement: [(3, 9, 8), (9, 5, 16, 8), (3, 5, 16)],
    ext.squared_vote_lengths: [(3, 9, 8), (9, 5, 16, 8)],
    ext.softmax_coupling: [(3, 9, 5)],
    ext.squash: [(3, 9, 8)],
    ext.route_votes: [(3, 9, 5, 8)],
}
SCALES = {
    "usual": lambda x: x,
    "tiny": lambda x: 1e-4 * x,
    "saturating": lambda x: 30 * x,
    "one dominates": lambda x: x * torch.where(torch.arange(9) == 1, 1, 1e-7).view(9, *[1] * (x.dim() - 2)),
}


@on_each_back_end
@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("block", BLOCKS)
def test_a_block(path, block, scale):
    generator = torch.Generator().manual_seed(0)
    cases = [[torch.randn(shape, generator=generator) for shape in BLOCKS[block]] for _ in range(DRAWS)]

    def results(backend, **to):
        function = functools.partial(block, backend=backend)
        return [
            results_by_loss(function, [x.to(**to) for x in (SCALES[scale](first), *rest)])
            for first, *rest in cases
        ]

    assert_as_accurate_as_plain(
        results("native", device=path.device),
        results("reference", dtype=torch.float32),
        results("reference", dtype=torch.float64),
    )


@pytest.mark.parametrize("name", [name for name in KINDS if not name.startswith("em")])
def test_inputs_as_large_as_the_manual_allows(name):
    cases = [fresh(name, torch.Generator().manual_seed(seed)) for seed in range(DRAWS)]
    cases = [(layer, [u * 1e12, *others]) for layer, (u, *others) in cases]
    assert_as_accurate_as_plain(
        *(
            [layer_results(*case, backend, dtype=dtype) for case in cases]
            for backend, dtype in [
                ("native", torch.float32),
                ("reference", torch.float32),
                ("reference", torch.float64),
            ]
        )
    )


@pytest.mark.parametrize("infinity", [torch.inf, -torch.inf])
@pytest.mark.parametrize("name", KINDS)
def test_an_infinite_input_gives_nan_wherever_the_reference_does(name, infinity):
    layer, inputs = fresh(name, torch.Generator().manual_seed(0))
    for parameter in layer.parameters():  # all of one sign, so that no two infinities cancel
        torch.nn.init.uniform_(parameter, 0.1, 0.2)
    inputs[0].view(-1)[0] = infinity
    native, plain = (layer_results(layer, inputs, backend) for backend in ("native", "reference"))
    assert plain["output 0"].isnan().any()
    for output in [key for key in plain if key.startswith("output")]:
        assert not native[output][plain[output].isnan()].isfinite().any(), output


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.filterwarnings("ignore:.*second derivatives of EM")
def test_third_derivatives(name):
    layer, (u, *others) = fresh(name, torch.Generator().manual_seed(0))
    u = u.double().requires_grad_()
    if hasattr(layer, "route_weight"):  # which starts at zero, where the layer is linear
        layer.route_weight.data = torch.arange(layer.route_weight.numel()).sin().view_as(layer.route_weight)

    def third(backend):
        result = on_backend(layer, backend).double()(u, *(x.double() for x in others))
        result = result[0] if isinstance(result, tuple) else result
        for _ in range(3):
            (result,) = torch.autograd.grad(
                (result * u.new_ones(result.shape).cumsum(-1).sin()).sum(), u, create_graph=True
            )
        return result

    expected = third("reference")
    assert (third("native") - expected).norm() < 1e-7 * expected.norm()
