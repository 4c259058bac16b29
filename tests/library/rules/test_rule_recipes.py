"""The manual's rules and recipes, against recorded calls or plain PyTorch on stored votes."""

from types import SimpleNamespace as Old

import pytest
import torch
from manual import python_blocks, run, run_guide
from other_routings import assert_recorded, load
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

UCAPS, APPLE = "VinAIResearch/3D-UCaps", "apple/ml-capsules-inverted-attention-routing"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def votes_of(u, weight):
    return torch.einsum("ijed,bid->bije", weight, u)


def squashed(s, dim=-1, k=1.0, eps=1e-7):
    square = s.square().sum(dim, keepdim=True)
    return square / (k + square) * s / (square + eps).sqrt()


def dot(votes, v):
    return (votes * v).sum(3)


def plain(votes, couple=lambda logits: logits.softmax(2), activate=lambda s: squashed(s, 2), agree=dot):
    """Three iterations on votes [B, I, J, E, ...]. Returns the last sum and its activation."""
    logits = torch.zeros_like(votes[:, :, :, 0])
    for _ in range(3):
        s = (couple(logits).unsqueeze(3) * votes).sum(1)
        v = activate(s)
        logits = logits + agree(votes, v.unsqueeze(1))
    return s, v


def cosine(votes, v):
    return F.cosine_similarity(votes, v, dim=3)


def assert_same(got, want, inputs):
    assert_close(got, want, rtol=1e-10, atol=1e-10)
    gradients = [torch.autograd.grad(x.sin().sum(), inputs, retain_graph=True) for x in (got, want)]
    assert_close(*gradients, rtol=1e-10, atol=1e-10)


def two_best(logits):
    kept = (logits[..., None, :] > logits[..., None]).sum(-1) < 2
    return logits.exp() * kept / (logits.exp() * kept).sum(-1, keepdim=True)


@pytest.mark.parametrize(
    ("role", "name", "definition"),
    [
        ("agree", "agreement", dot),
        ("couple", "with_temperature", lambda logits: (2 * logits).softmax(-1)),
        ("couple", "top_k", two_best),
        ("couple", "with_dropout", lambda logits: F.dropout(logits.softmax(-1).contiguous(), 0.1)),
        ("agree", "cosine", cosine),
    ],
)
def test_own_rules(role, name, definition):
    names, (u, weight) = run(python_blocks("rules.md")), leaves((3, 7, 4), (7, 5, 6, 4))
    torch.manual_seed(1)
    got = names["route"](u, weight, **{role: names[name]})
    torch.manual_seed(1)
    assert_same(got, plain(votes_of(u, weight), **{role: definition})[1], (u, weight))


def recorded_inputs(name, *keys, to=("cpu",)):
    recorded, _ = load(name)
    return recorded, {key: recorded[key].to(*to).requires_grad_() for key in keys}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_ucaps_without_votes(path, dtype):
    recorded, inputs = recorded_inputs("ucaps-cosine", "u", "weight", to=(path.device, dtype))
    weight = inputs["weight"].flatten(0, 2)[..., None, None]
    assert_close(weight.cpu(), recorded["native_weight"].to(dtype))
    old = Old(biases=recorded["bias"].to(weight)[..., None, None], num_routing=3)
    conv = Old(weight=weight, bias=weight.new_zeros(len(weight)))
    v = run_guide(UCAPS, 1, x=inputs["u"][..., None, None], old=old, conv=conv)["v"]
    assert_recorded(recorded, {"v": v[..., 0, 0]}, inputs)


def test_ucaps_on_stored_votes():
    recorded, inputs = recorded_inputs("ucaps-cosine", "u", "weight")
    votes, biases = (x[..., None, None] for x in (votes_of(**inputs), recorded["bias"]))
    assert_recorded(recorded, {"v": run_guide(UCAPS)["update_routing"](votes, biases, 3)[..., 0, 0]}, inputs)


def convolved(conv, x):
    return torch.stack([conv(x[:, i]) for i in range(x.shape[1])], 1).unflatten(2, (3, 5))


def test_ucaps_in_three_dimensions_with_a_shared_convolution():
    (x, biases), conv = leaves((2, 4, 6, 2, 3, 2), (3, 5, 1, 1, 1)), nn.Conv3d(6, 15, 1).double()
    s, _ = plain(convolved(conv, x), activate=lambda s: s + biases, agree=cosine)
    for v in (
        run_guide(UCAPS, 1, x=x, old=Old(biases=biases, num_routing=3), conv=conv)["v"],
        run_guide(UCAPS)["update_routing"](convolved(conv, x), biases, 3),
    ):
        assert_same(v, squashed(s + biases, 2, eps=0), (x, biases, *conv.parameters()))


def test_cedrickchee():
    recorded, inputs = recorded_inputs("cedrickchee-batch-mean", "u")
    old = Old(weight=recorded["native_weight"], num_routing=3)
    names = run_guide("cedrickchee/capsule-net-pytorch", x=inputs["u"].mT, old=old)
    assert_recorded(recorded, {"v": names["v"][..., 0]}, inputs | {"weight": names["layer"].weight})


def test_capsgnn():
    u, weight = leaves((3, 7, 4), (7, 5, 6, 4))
    v = run_guide("benedekrozemberczki/CapsGNN", x=u.mT, old=Old(W=weight[None]))["v"]
    _, want = plain(
        votes_of(u, weight), activate=lambda s: squashed(s, 1, eps=0), agree=lambda *pair: dot(*pair).mean(0)
    )
    assert_same(v, want[..., None], u)


def test_nlp_capsule():
    (u, weight), labels = leaves((3, 7, 4), (7, 8, 6, 4)), [5, 0, 2]
    v = run_guide("andyweizhao/NLP-Capsule", x=u, old=Old(W1=weight[None]), labels=labels)["v"]
    _, want = plain(
        votes_of(u, weight[:, labels]),
        couple=lambda logits: F.normalize(logits.softmax(2), p=1, dim=1),
        activate=lambda s: squashed(s, k=0.5, eps=0),
        agree=lambda votes, v: 1 - (squashed(votes, k=0.5, eps=0) - v).square().sum(-1),
    )
    assert_same(v, want[..., None], (u, weight))


def test_attention():
    recorded, inputs = recorded_inputs("attention-a", "u")
    old = Old(W=recorded["W"].permute(1, 0, 3, 2), b=recorded["bias"].T[..., None])
    names = run_guide("akhdanfadh/efficient-capsnet-pytorch", x=inputs["u"], old=old)
    assert_recorded(
        recorded, {"v": names["v"]}, inputs | {"W": names["layer"].weight, "bias": names["layer"].bias}
    )


def test_kmeans():
    recorded, inputs = recorded_inputs("kmeans-a", "u")
    old = Old(
        weight=recorded["W"].transpose(0, 1), share_weight=False, num_iterations=3, squash=True, kwargs={}
    )
    names = run_guide("leftthomas/CapsuleLayer", 1, x=inputs["u"], old=old)
    assert_recorded(
        recorded, {"v": names["v"], "c": names["probs"].mT}, inputs | {"W": names["layer"].weight}
    )


def test_self_routing():
    recorded, inputs = recorded_inputs("self-routing-a", "u", "a")
    parameters = {
        "W1": recorded["W"].flatten(1, 2),
        "W2": recorded["W_route"],
        "b2": recorded["bias"][None, None],
    }
    old = Old(A=4, B=5, C=8, k=2, stride=1, pad=0, **parameters)
    x, a = (inputs[key].reshape(3, 2, 2, -1).movedim(3, 1) for key in ("u", "a"))
    names = run_guide("coder3000/SR-CapsNet", x=x, a=a, old=old)
    inputs |= dict(zip(("W", "W_route", "bias"), names["layer"].parameters(), strict=True))
    assert_recorded(recorded, {"v": names["v"].view(3, 5, 6), "act": names["act"].view(3, 5)}, inputs)


@pytest.mark.parametrize(
    ("name", "key", "order"), [("inverted-a", "W", (0, 3, 1, 2)), ("inverted-matrix-a", "M", (0, 2, 3, 1))]
)
def test_inverted(name, key, order):
    recorded, inputs = recorded_inputs(name, "u")
    norm = Old(weight=recorded["gain"], bias=recorded["shift"])
    old = Old(w=recorded[key].permute(order), matrix_pose=key == "M", nonlinear_act=norm)
    names = run_guide(APPLE, x=inputs["u"], old=old, start=None)
    layer, v = names["layer"], names["v"]
    for _ in range(load(name)[1]["iterations"] - 1):
        v = layer(inputs["u"], start=v)
    assert_recorded(
        recorded, {"v": v}, inputs | {key: layer.weight, "gain": layer.gain, "shift": layer.shift}
    )


def test_inverted_windows():
    windows, weight, start = leaves((2, 3, 2, 2, 4, 1, 7), (2, 2, 3, 7, 5, 6), (2, 5, 4, 1, 6))
    old = Old(
        w=weight, matrix_pose=False, nonlinear_act=nn.LayerNorm(6).double(), input_expansion=lambda x: x
    )
    layer = run_guide(APPLE, x=torch.zeros(12, 7).double(), old=old, start=None)["layer"]
    v = run_guide(APPLE, 1, x=windows, old=old, layer=layer, start=start)["v"]
    votes = torch.einsum("btyxhwd,yxtdje->tyxbjhwe", windows, weight).flatten(0, 2)
    c = ((votes * start).sum(-1, keepdim=True) / 6**0.5).softmax(2)
    assert_same(v, old.nonlinear_act((c * votes).sum(0)), (windows, start))


def test_bias_in_the_last_iteration():
    u, weight, bias = inputs = leaves((3, 7, 4), (7, 5, 6, 4), (5, 6))
    v = run_guide("A bias in the last iteration only", x=u, weight=weight, bias=bias)["v"]
    assert_same(v, squashed(plain(votes_of(u, weight))[0] + bias), inputs)


def test_each_number_squashed_alone():
    u, weight = inputs = leaves((3, 7, 4), (7, 5, 6, 4))
    v = run_guide("Each number squashed alone", x=u, weight=weight)["v"]
    assert_same(v, plain(votes_of(u, weight), activate=lambda s: s * s.abs() / (1 + s * s))[1], inputs)


def test_convolve_then_route():
    (x, bias), conv = leaves((2, 4, 6, 3, 4, 5), (3, 5)), nn.Conv3d(6, 15, 3, padding=(1, 0, 1)).double()
    v = run_guide("Convolve, then route", x=x, conv=conv, J=3, E=5, bias=bias)["v"]
    _, want = plain(convolved(conv, x), activate=lambda s: squashed(s + bias[..., None, None, None], 2))
    assert_same(v, want, (x, bias, *conv.parameters()))


def test_softmax_over_positions_and_types():
    (votes,) = leaves((2, 4, 3, 5, 2, 6))
    v = run_guide("A softmax over positions and types together", votes=votes)["v"]
    assert_same(v, plain(votes, couple=lambda x: x.flatten(2).softmax(2).view(x.shape))[1], votes)
