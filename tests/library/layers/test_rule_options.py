"""The options that change the loop itself: ``coupling``, ``accumulate``, ``similarity`` and ``detach``."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from routing_cases import assert_accurate, random_case
from torch import nn
from torch.testing import assert_close

import hcapsnet_ext as ext
from hcapsnet_ext.ops.dynamic import composed


def over_inputs(logits):
    return logits.softmax(1)  # counted from the front, so it needs the batch axis


OPTIONS = {
    "sigmoid": {"coupling": torch.sigmoid},
    "in-place": {"coupling": torch.sigmoid_, "accumulate": False},
    "over-inputs": {"coupling": over_inputs},
    "replaced": {"accumulate": False},
    "detached": {"detach": "agreement"},
    "cosine": {"similarity": "cosine"},
    "mean-cosine": {"similarity": "cosine", "batch_mean": True, "accumulate": False},
    "detached-cosine": {"similarity": "cosine", "detach": "agreement"},
    "all": {"coupling": torch.sigmoid, "accumulate": False, "detach": "agreement", "batch_mean": True},
}


def plain_loop(votes, iterations, bias=0, logits=0, *, coupling=None, accumulate=True, **options):
    b = initial = torch.zeros_like(votes[..., 0]) + logits
    for _ in range(iterations):
        c = b.softmax(-1) if coupling is None else coupling(b.clone())
        s = torch.einsum("bij,bije->bje", c, votes) + bias
        q = s.square().sum(-1, keepdim=True)
        v = q / (1 + q) * s / (q + 1e-7).sqrt()
        agreement = torch.einsum("bije,bje->bij", votes, v)
        if options.get("similarity") == "cosine":
            agreement = torch.cosine_similarity(votes, s[:, None], dim=-1)
        agreement = agreement.detach() if options.get("detach") else agreement
        b = (b if accumulate else initial) + (agreement.mean(0) if options.get("batch_mean") else agreement)
    return v


def draw(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def with_gradients(v, tensors):
    return v, torch.autograd.grad(v.sin().sum(), list(tensors))


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("name", OPTIONS)
def test_results_and_gradients_are_those_of_a_plain_loop(name, backend):
    u, weight, bias, logits = draw((2, 5, 4), (5, 3, 2, 4), (3, 2), (5, 3))
    for iterations in (1, 2, 4):
        for extras in ({}, {"bias": bias}, {"logits": logits}):
            tensors, options = (u, weight, *extras.values()), extras | OPTIONS[name]
            votes = [torch.einsum("ijed,bid->bije", weight, u) for _ in range(2)]
            expected = with_gradients(plain_loop(votes[0], iterations, **options), tensors)
            for v in (
                ext.dynamic_routing(u, weight, iterations, backend=backend, **options),
                ext.route_votes(votes[1], iterations, backend=backend, **options),
            ):
                assert_close(with_gradients(v, tensors), expected)


@pytest.mark.parametrize("seed", range(24))
def test_the_cosine_combines_with_every_form_and_option(path, seed):
    case = random_case(seed)
    case = replace(case, options=case.options | {"similarity": "cosine"})
    assert_accurate(case.run, case.tensors(torch.float32, path.device), draws=3)


class Temperature(nn.Module):
    def __init__(self, dim=-1):
        super().__init__()
        self.dim, self.value = dim, nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, logits):
        return (logits / self.value).softmax(self.dim)


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(("axis", "dim"), [("outputs", -1), ("inputs", -2)])
def test_masks_mean_for_a_softmax_given_as_a_function_what_they_do_for_ours(axis, dim, late, backend):
    tensors, function = draw((2, 5, 4), (5, 3, 2, 4)), Temperature(dim)
    options = {
        "input_mask": torch.arange(5) < torch.tensor([[3], [0]]),
        "output_mask": torch.tensor([True, False, True]),
        "mask_after_softmax": late,
        "return_coupling": True,
    }
    expected, expected_c = ext.dynamic_routing(*tensors, softmax_over=axis, **options)
    v, c = ext.dynamic_routing(*tensors, coupling=function, backend=backend, **options)
    assert torch.autograd.grad(v.sum(), function.value, retain_graph=True)[0].isfinite()
    assert_close((with_gradients(v, tensors), c), (with_gradients(expected, tensors), expected_c))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sigmoid", "replaced", "detached", "cosine", "module"])
def test_a_layers_options_survive_copies_compilation_and_export(name):
    options = OPTIONS.get(name) or {"coupling": Temperature(-2)}
    layer = ext.RoutingCapsules(5, 4, 3, 2, learn_logits=True, init_std=1.0, **options).double()
    (u,) = draw((2, 5, 4))
    v = plain_loop(torch.einsum("ijed,bid->bije", layer.weight, u), 3, logits=layer.logits, **options)
    expected = with_gradients(v, (u, *layer.parameters()))
    for model in (
        copy.deepcopy(layer),
        pickle.loads(pickle.dumps(layer)),
        torch.fx.symbolic_trace(nn.Sequential(layer)),
        torch.compile(layer, backend="aot_eager", fullgraph=True),
        torch.export.export(layer, (u,)).module(),
    ):
        parameters = sorted(model.parameters(), key=lambda parameter: -parameter.dim())
        assert_close(with_gradients(model(u), (u, *parameters)), expected)


def test_replaced_logits_and_a_plain_detached_agreement_keep_the_fused_kernels(monkeypatch):
    monkeypatch.delattr(composed, "route")
    tensors = draw((2, 5, 4), (5, 3, 2, 4))
    native, plain = (
        ext.dynamic_routing(*tensors, 3, accumulate=False, detach="agreement", backend=backend)
        for backend in ("native", "reference")
    )
    assert_close(native, plain)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"coupling": "sigmoid"}, TypeError, "function of the logits"),
        ({"coupling": torch.sum}, ValueError, r"coupling must return .* \[2, 5, 3\]"),
        ({"coupling": torch.sigmoid, "leaky": True}, ValueError, "replaces the softmax"),
        ({"coupling": torch.sigmoid, "softmax_over": "inputs"}, ValueError, "replaces the softmax"),
        ({"detach": "votes"}, ValueError, "'agreement'"),
        ({"accumulate": "no"}, TypeError, "accumulate"),
        ({"similarity": "tanimoto"}, ValueError, "similarity .*'cosine'"),
    ],
)
def test_a_bad_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        ext.dynamic_routing(*draw((2, 5, 4), (5, 3, 2, 4)), **options)
