"""Each rule on the blocks, against its twin on stored votes."""

import math

import pytest
import torch
from torch import ones
from torch.nn import functional as F
from torch.testing import assert_close

from hcapsnet_ext import attention_routing, inverted_routing, kmeans_routing, reference, self_routing
from hcapsnet_ext.ops.votes import blocks
from hcapsnet_ext.rules.votes import StoredVotes, votes_of

I, D, J, E = 7, 4, 3, 6  # noqa: E741
WEIGHT, SHARED, POSES = (I, J, E, D), (1, J, E, D), (I, J, 2, 2)
SIMILARITIES = ("dot", "cosine", "pearson", "tanimoto")
CHOICE = {"a": (..., I), "route_weight": (I, J, D), "bias": (I, J)}
# The rule, its tensors' shapes with ... for the batch, and its options.
CASES = {
    "attention": (attention_routing, {"weight": WEIGHT, "bias": (I, J)}, {}),
    "attention-shared": (attention_routing, {"weight": SHARED, "bias": (I, J)}, {}),
    "self": (self_routing, {"weight": WEIGHT, **CHOICE}, {}),
    "self-classes": (self_routing, CHOICE, {"weight": None}),
    **{name: (kmeans_routing, {"weight": WEIGHT}, {"similarity": name}) for name in SIMILARITIES},
    "pearson-shared": (kmeans_routing, {"weight": SHARED}, {"similarity": "pearson", "squash": False}),
    "inverted": (inverted_routing, {"weight": WEIGHT, "gain": (E,), "shift": (E,)}, {"iterations": 3}),
    "inverted-once": (inverted_routing, {"weight": SHARED, "gain": (E,), "shift": (E,)}, {"iterations": 1}),
    "inverted-poses": (
        inverted_routing,
        {"weight": POSES, "gain": (D,), "shift": (D,), "start": (..., J, D)},
        {"matrix_pose": True},
    ),
}
every_case = pytest.mark.parametrize("case", CASES)
stored_or_rebuilt = pytest.mark.parametrize("batch", [(1,), (D + 1,)], ids=["stored", "rebuilt"])


def sample(case, batch=(D + 1,), dtype=torch.float64):
    torch.manual_seed(0)
    shapes = {"u": (..., I, D), **CASES[case][1]}
    return {
        name: (torch.rand if name == "a" else torch.randn)((*batch, *s[1:]) if s[0] is ... else s).to(dtype)
        for name, s in shapes.items()
    }


def call(case, tensors, backend="native"):
    rule, _, options = CASES[case]
    return [x for x in rule(**tensors, **options, return_coupling=True, backend=backend) if x is not None]


def step(case, tensors, backend):
    """The results, then the gradients of a fixed linear loss."""
    leaves = {name: x.detach().requires_grad_() for name, x in tensors.items()}
    results = call(case, leaves, backend)
    loss = sum((x.flatten() * (torch.arange(x.numel()) % 7 - 3) / 4).sum() for x in results)
    return results, torch.autograd.grad(loss, list(leaves.values()))


@every_case
@pytest.mark.parametrize("batch", [(), (0,), (2,), (3,), (2, 3)], ids=str)
def test_blocks_equal_the_reference(case, batch):
    tensors = sample(case, batch)
    got, want = step(case, tensors, "native"), step(case, tensors, "reference")
    assert_close(got, want, rtol=1e-10, atol=1e-10)
    assert got[0][-1].shape == (*batch, I, J)
    assert all(x.is_contiguous() for x in (*got[0], *want[0]))


@every_case
@stored_or_rebuilt
def test_second_derivatives(case, batch):
    def curvature(backend):
        tensors = {name: x.requires_grad_() for name, x in sample(case, batch).items()}
        (slope,) = torch.autograd.grad(
            call(case, tensors, backend)[0].sin().sum(), tensors["u"], create_graph=True
        )
        return torch.autograd.grad(slope.square().sum(), list(tensors.values()))

    assert_close(curvature("native"), curvature("reference"), rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("scale", [1e-20, 1e-12, 1e-6, 1e3])
def test_kmeans_by_dot_products_is_fused_at_any_scale(scale, monkeypatch):
    monkeypatch.delattr(blocks, "agreement")
    tensors = sample("dot")
    tensors["u"] = tensors["u"] * scale
    assert_close(call("dot", tensors), call("dot", tensors, "reference"), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(
    "case", [case for case in CASES if case != "dot"]
)  # whose state is mostly padding here
def test_no_votes_are_kept(case):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        step(case, sample(case, (20,)), "native")
    assert 0 < max(sizes) < 20 * I * J * min(D, E)


def test_votes_are_stored_only_while_they_are_no_larger_than_the_weight():
    def are_stored(batch, weight, matrix_pose=False, trains=False):
        weight = ones(weight, requires_grad=trains)
        return isinstance(votes_of(ones(*batch, I, D), weight, matrix_pose), StoredVotes)

    assert are_stored((D // 2,), WEIGHT, trains=True) and not are_stored((D // 2 + 1,), WEIGHT, trains=True)
    assert are_stored((1,), WEIGHT) and not are_stored((2,), WEIGHT)
    assert are_stored((), POSES, True) and not are_stored((2,), POSES, True)
    assert not are_stored((), SHARED)
    assert not torch.vmap(lambda _: torch.tensor(are_stored((), WEIGHT)))(ones(9)).any()


@pytest.mark.slow
@every_case
@stored_or_rebuilt
@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("zeroed", [{"u", "a", "start"}, {"a", "weight"}], ids=["inputs", "weights"])
def test_zeros_give_finite_results_and_gradients(case, batch, backend, dtype, zeroed):
    tensors = {name: x * (name not in zeroed) for name, x in sample(case, batch, dtype).items()}
    results, gradients = step(case, tensors, backend)
    assert all(x.isfinite().all() for x in (*results, *gradients))


@pytest.mark.parametrize("logit", [-65, -85, -95, -200])
def test_an_output_that_no_input_chooses_has_finite_gradients(logit):
    tensors = sample("self", dtype=torch.float32)
    tensors["bias"][:, 0] = logit
    results, gradients = step("self", tensors, "native")
    assert all(x.isfinite().all() for x in (*results, *gradients))
    assert (results[0][:, 0].norm() > 1) == (logit == -65)


@every_case
@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_rounds_only_the_results(case, backend, dtype, autocast):
    tensors = sample(case, dtype=dtype)
    tensors["u"] = tensors["u"] * 256  # so that squared lengths pass fp16's largest number
    if "route_weight" in tensors:  # or some outputs would receive less than float32 can hold
        tensors["route_weight"] = tensors["route_weight"] / 256
    wide = {name: x.float() for name, x in tensors.items()}
    with torch.autocast("cpu", dtype, enabled=autocast):
        got = call(case, wide if autocast else tensors, backend)
    assert_close(got, [x.to(dtype) for x in call(case, wide, backend)], rtol=0, atol=0)
    assert_close(
        got,
        [x.to(dtype) for x in call(case, {n: x.double() for n, x in wide.items()}, "reference")],
        rtol=0.01,
        atol=0.01,
    )


@pytest.mark.parametrize("similarity", SIMILARITIES[1:])
def test_similarities_are_the_textbook_ones(similarity):
    u, weight = sample("dot", ()).values()
    votes = torch.einsum("ijed,id->ije", weight, u)
    vote, centres = votes[2], votes.sum(0) / J
    dot = (vote * centres).sum(-1)
    logits = {
        "cosine": F.cosine_similarity(vote, centres),
        "pearson": torch.corrcoef(torch.cat([vote, centres])).diagonal(J),
        "tanimoto": dot / ((vote - centres).square().sum(-1) + dot),
    }[similarity]
    assert_close(reference.kmeans_routing(u, weight, 1, similarity=similarity)[1][2], logits.softmax(0))


def test_inverted_routing_goes_on_from_an_earlier_result():
    tensors = sample("inverted")
    first = inverted_routing(**tensors, iterations=1)
    assert_close(
        inverted_routing(**tensors, iterations=2, start=first), inverted_routing(**tensors, iterations=3)
    )


@pytest.mark.parametrize(
    ("case", "name", "value", "error"),
    [
        ("attention", "u", ones(3), ValueError),
        ("attention", "bias", ones(J, I), ValueError),
        ("attention", "bias", None, TypeError),
        ("attention", "return_coupling", "yes", TypeError),
        ("attention", "backend", "cuda", ValueError),
        ("self", "a", ones(3, I, 1), ValueError),
        ("self", "a", ones(3, I).bool(), TypeError),
        ("self", "weight", ones(I, J, D, E), ValueError),
        ("self", "route_weight", ones(I, J + 1, D), ValueError),
        ("self", "bias", ones(I, J, device="meta"), ValueError),
        ("self-classes", "u", ones(3), ValueError),
        ("self-classes", "route_weight", ones(D), ValueError),
        ("dot", "weight", ones(WEIGHT).double(), TypeError),
        ("dot", "iterations", 0, ValueError),
        ("dot", "similarity", "tonimoto", ValueError),
        ("dot", "squash", "exponential", TypeError),
        ("inverted", "weight", ones(I, J, 1, D), ValueError),
        ("inverted", "gain", ones(J, E), ValueError),
        ("inverted", "shift", 0.0, TypeError),
        ("inverted", "start", ones(3, E, J), ValueError),
        ("inverted", "iterations", math.inf, TypeError),
        ("inverted", "matrix_pose", 2, TypeError),
    ],
)
def test_a_mistake_names_its_argument(case, name, value, error):
    rule, _, options = CASES[case]
    with pytest.raises(error, match=rf"^{name} "):
        rule(**sample(case, dtype=torch.float32) | options | {name: value})
