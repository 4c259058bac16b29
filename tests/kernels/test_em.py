"""EM routing's outputs and every gradient against the float64 reference, also where other layers give NaN."""

import json
import random
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import host_shim
import numpy as np
import pytest
import routing_cases
import torch

from hcapsnet_ext import class_em_routing, conv_em_routing, em_routing

# One ill-conditioned output often makes the whole error, and then a single draw says little of its size.
assert_accurate = partial(routing_cases.assert_accurate, draws=4)
VARIANTS = ["gritzman", "hahn", "yang"]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
NAMES = ("u", "a", "weight", "beta_u", "beta_a")
KNOWN_ANSWERS = Path(__file__).parents[1] / "support" / "known_answers" / "other_routings"


@dataclass(frozen=True)
class Case:
    capsules: tuple  # (B, I), or (B, H, W, T)
    outputs: int = 3
    pose: int | tuple = 4  # P, or (D, E) for a full matrix
    options: dict = field(default_factory=dict)  # a map without a kernel_size is routed to class capsules

    def __str__(self):
        return "-".join(
            map(str, ["x".join(map(str, self.capsules)), self.outputs, self.pose, *self.options.values()])
        )

    def where(self, **options):
        return replace(self, options={**self.options, **options})

    def tensors(self, dtype=torch.float32, device="cpu"):
        generator = torch.Generator().manual_seed(0)
        normal = partial(torch.randn, generator=generator, dtype=torch.float64)
        in_dim, *matrix = (
            (self.pose**2, self.pose, self.pose)
            if isinstance(self.pose, int)
            else (self.pose[0], *self.pose[::-1])
        )
        inputs = self.capsules[-1] * int(np.prod(np.broadcast_to(self.options.get("kernel_size", 1), 2)))
        made = {
            "u": normal(*self.capsules, in_dim),
            "a": normal(self.capsules).sigmoid(),
            "weight": normal(inputs, self.outputs, *matrix) / matrix[1] ** 0.5,
            "beta_u": normal(self.outputs) / 4,
            "beta_a": normal(self.outputs),
        }
        return {name: tensor.to(device, dtype) for name, tensor in made.items()}

    def forward(self, tensors, backend="native"):
        function = (
            em_routing
            if len(self.capsules) == 2
            else conv_em_routing
            if "kernel_size" in self.options
            else class_em_routing
        )
        return function(**tensors, matrix_pose=isinstance(self.pose, int), **self.options, backend=backend)

    def run(self, tensors, backend="native", wanted=NAMES):
        leaves = {name: tensors[name].detach().requires_grad_() for name in wanted}
        v, act = self.forward({**tensors, **leaves}, backend)
        upstream = [
            (torch.arange(x[:1].numel()).sin() * 8).round().to(x).view_as(x[:1]).expand_as(x) / 8
            for x in (v, act)
        ]
        gradients = torch.autograd.grad((v, act), list(leaves.values()), upstream)
        return {"v": v.detach(), "act": act.detach()} | {
            "grad_" + name: grad for name, grad in zip(leaves, gradients, strict=True)
        }


DENSE, CLASSES = Case((3, 40)), Case((3, 3, 4, 4))
CONVOLUTIONAL = Case((3, 4, 5, 5), options={"kernel_size": 3, "stride": (1, 2)})
each_form = pytest.mark.parametrize("case", [DENSE, CONVOLUTIONAL, CLASSES], ids=str)
each_variant = pytest.mark.parametrize("variant", VARIANTS)
# With few inputs to an output its variance collapses, and no two roundings agree.
STEADY = {"variance_floor": 0.05}

# Enough samples for a CPU to take each window through the whole backward pass.
WHOLE_PASS = Case((9, 5, 5, 2), 3, options={"kernel_size": 2, "variant": "hahn", **STEADY})

AWKWARD = [
    WHOLE_PASS,
    Case((8, 7, 8, 1), 18, 2, {"kernel_size": 2, "variant": "yang", "iterations": 2, **STEADY}),
    Case((131, 7), 3, (3, 5), STEADY),
    Case((128, 2, 2, 2), 2, options={"iterations": 2, **STEADY}),
    Case((2, 5, 5, 8), 16, options={"kernel_size": 3, "stride": 2, "iterations": 2}),
    Case((1, 70), 35, options=STEADY),
    Case((2, 1), 1, options={"iterations": 1, **STEADY}),
    Case((2, 900), 2, 2),
    Case((90, 9), 2, 3, STEADY),
    Case((9, 3, 3, 40), 9, 2, {"kernel_size": 2, "iterations": 2}),  # in parts on a CPU
    Case((5, 1000), 60, (1, 2), {"iterations": 2, **STEADY}),  # and on a GPU
    Case((1, 6, 7, 6), 2, 3, {"kernel_size": (2, 1), "stride": 3, **STEADY}),  # capsules in no window
    Case((2, 3, 3, 6), 2, 2, {"kernel_size": 2, "stride": 2}),
    Case((2, 2, 2, 6), 2, 4, {"kernel_size": 2}),
    Case((2, 12), 2, (128, 3), STEADY),
    Case((1, 12), 2, (3, 128), {"iterations": 2, **STEADY}),
    Case((2, 1, 4, 8), 5, (6, 7), {"variant": "yang"}),
    CLASSES.where(add_coordinates=False),
    # Windows that a CPU takes through all iterations alone, in parts and with several vectors of outputs.
    Case((2, 4, 3, 3), 19, options={"kernel_size": 2, "variant": "hahn", "iterations": 4, **STEADY}),
    Case((9, 3, 3, 40), 9, 2, {"kernel_size": 2, "variant": "hahn", "iterations": 2}),
    # Long vectors, whose votes a CPU stores for a part of the batch.
    Case((35, 6), 9, (37, 5), STEADY),
    Case((2, 7, 8, 2), 3, (24, 4), {"kernel_size": 2, **STEADY}),
    Case((3, 4, 5, 2), 18, (32, 3), {"iterations": 2, "variant": "hahn", **STEADY}),
    *(Case((2, 24), 2, side, {"iterations": 2}) for side in range(5, 9)),
]


@pytest.mark.slow
@pytest.mark.parametrize("case", AWKWARD, ids=str)
def test_awkward_shapes(path, case):
    assert_accurate(case.run, case.tensors(device=path.device))


def test_long_poses_are_typically_as_accurate_as_plain_pytorch(path):
    """A median over samples sees a loss of accuracy that the margin for a single case hides."""
    case = Case((100, 12), 2, (3, 128), {"iterations": 2, **STEADY})
    tensors = case.tensors(device=path.device)
    exact, _ = case.forward({name: t.double() for name, t in tensors.items()}, "reference")
    native, plain = (
        (case.forward(tensors, backend)[0] - exact).flatten(1).norm(dim=1).median()
        for backend in ("native", "reference")
    )
    assert native < 1.8 * plain


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_and_options(path, seed):
    pick = random.Random(seed)
    options = {"variant": VARIANTS[seed % 3], "iterations": pick.randint(1, 4), **STEADY}
    options["inverse_temperature"] = pick.choice([0.001, 0.01, 0.05])
    capsules = (pick.randint(1, 3), pick.randint(3, 4), pick.randint(3, 5), pick.randint(2, 5))
    if (form := pick.randrange(3)) == 0:
        capsules = (capsules[0], pick.choice([9, 17, 65]))
    elif form == 1:
        options |= {"kernel_size": (pick.randint(2, 3), pick.randint(2, 3)), "stride": pick.randint(1, 2)}
    case = Case(capsules, pick.choice([2, 3, 5, 17]), pick.choice([4, 4, 2, 3, (5, 6)]), options)
    assert_accurate(case.run, case.tensors(DTYPES[seed % 4], path.device))


@pytest.mark.parametrize("case", [DENSE, CONVOLUTIONAL, CLASSES, WHOLE_PASS], ids=str)
def test_each_gradient_alone_is_the_same(path, case):
    tensors = case.where(iterations=2).tensors(device=path.device)
    together = case.run(tensors)
    for name in NAMES:
        assert torch.equal(case.run(tensors, wanted=[name])["grad_" + name], together["grad_" + name]), name


@pytest.mark.parametrize("case", [DENSE, CONVOLUTIONAL, CLASSES, WHOLE_PASS], ids=str)
def test_a_sample_has_the_same_bits_alone_and_in_inference(path, case):
    tensors = case.tensors(device=path.device)
    whole, second = case.run(tensors), {**tensors, "u": tensors["u"][1:2], "a": tensors["a"][1:2]}
    alone = case.run(second)
    for name in ("v", "act", "grad_u", "grad_a"):
        assert torch.equal(alone[name], whole[name][1:2]), name
    tensors["u"][0] = torch.nan
    with torch.no_grad():
        v, act = case.forward(tensors)
    assert (
        v[0].isnan().all() and torch.equal(v[1:], whole["v"][1:]) and torch.equal(act[1:], whole["act"][1:])
    )


def no_activations(tensors):
    tensors["a"][1] = 0


def one_input(tensors):
    tensors["a"].flatten(1)[:, 1:] = 0


def identical_votes(tensors):
    tensors["u"][:] = tensors["u"].flatten(0, -2)[0].clone()
    tensors["weight"][:] = tensors["weight"][0].clone()


def large_close_votes(tensors):
    tensors["weight"][:] = torch.eye(4) + 1e-4 * tensors["weight"].cpu()
    tensors["u"][:] = 1000 + tensors["u"] / 10


def an_output_far_from_the_rest(tensors):
    tensors["weight"][:, 0] *= 1000


@pytest.mark.slow
@pytest.mark.parametrize("case", [DENSE, CONVOLUTIONAL], ids=str)
@each_variant
@pytest.mark.parametrize(
    "spoil", [no_activations, one_input, identical_votes, large_close_votes, an_output_far_from_the_rest]
)
def test_where_other_layers_give_nan(path, case, variant, spoil):
    tensors = case.tensors(device=path.device)
    spoil(tensors)
    assert_accurate(case.where(variant=variant).run, tensors)


@each_form
@each_variant
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_five_iterations(path, case, variant, dtype):
    assert_accurate(case.where(variant=variant, iterations=5).run, case.tensors(dtype, path.device))


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_a_faint_vote_beside_a_strong_one_shares_the_variances_gradient(path, backend):
    u = torch.tensor([[10.0], [11.0]], device=path.device, requires_grad=True)
    a, weight, beta = u.new_tensor([1, 1e-7]), u.new_ones(2, 1, 1, 1), u.new_zeros(1)
    em_routing(u, a, weight, beta, beta, 1, backend=backend)[1].backward()
    torch.testing.assert_close(u.grad.cpu(), torch.tensor([[0.0061], [-0.0061]]), rtol=0.01, atol=0)


@each_form
@each_variant
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_one_negative_activation_gives_nan_in_its_sample(path, case, variant, backend):
    tensors = case.tensors(device=path.device)
    tensors["a"][1].view(-1)[0] = -1e-3
    results = case.where(variant=variant, iterations=1).run(tensors, backend)
    for name in ("v", "act", "grad_u"):
        assert results[name][1].isnan().any() and results[name][::2].isfinite().all(), name


def test_float16_votes_whose_squares_overflow(path):
    tensors = DENSE.tensors(torch.float16, path.device)
    tensors["u"] *= 1000
    assert_accurate(DENSE.run, tensors)


def test_any_memory_layout(path):
    def misaligned(tensor):
        return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view_as(tensor)

    tensors = CONVOLUTIONAL.tensors(device=path.device)
    expected = CONVOLUTIONAL.run(tensors)
    for layout in (misaligned, lambda tensor: tensor.transpose(0, -1).contiguous().transpose(0, -1)):
        results = CONVOLUTIONAL.run({name: layout(tensor) for name, tensor in tensors.items()})
        torch.testing.assert_close(results, expected, rtol=0, atol=0)


@each_variant
def test_gradcheck(path, variant):
    case = Case(
        (1, 3, 2, 2), 2, 2, {"kernel_size": 2, "variant": variant, "inverse_temperature": 0.1, **STEADY}
    )
    tensors = case.tensors(torch.float64, path.device)
    inputs = [tensor.requires_grad_() for tensor in tensors.values()]
    assert torch.autograd.gradcheck(
        lambda *given: case.forward(dict(zip(NAMES, given, strict=True))), inputs, fast_mode=True
    )


@pytest.mark.parametrize("name", ["em-dense", "em-shared", "em-conv", "em-hahn", "em-yang"])
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_known_answers(path, name, backend):
    known = np.load(KNOWN_ANSWERS / f"{name}-a.npz")
    given, matrix = json.loads(str(known["options"])), "M" if "M" in known else "W"
    variant = next(variant for variant in VARIANTS if variant[0] == given["variant"].lower())
    options = {"variant": variant, "inverse_temperature": given["lam"], "matrix_pose": matrix == "M"}
    if given["form"] == "conv":
        options |= {"kernel_size": given["kernel"], "stride": given["stride"]}
    function = {"dense": em_routing, "conv": conv_em_routing, "shared": class_em_routing}[given["form"]]
    names = ["u", "a", matrix, "beta_u", "beta_a"]
    inputs = [torch.tensor(known[key], device=path.device, requires_grad=True) for key in names]
    outputs = function(*inputs, given["iterations"], **options, backend=backend)
    upstream = [torch.tensor(known[key], device=path.device) for key in ("up_v", "up_act")]
    results = (*outputs, *torch.autograd.grad(outputs, inputs, upstream))
    for key, result in zip(["v", "act", *("grad_" + key for key in names)], results, strict=True):
        # Yang's variant all but cancels the activations, so their gradient is compared absolutely.
        scale = 1 if (variant, key) == ("yang", "grad_a") else np.abs(known[key]).max()
        torch.testing.assert_close(
            result.cpu(), torch.tensor(known[key]), rtol=0, atol=1e-10 * scale, msg=key
        )


IN_PARTS = Case((9, 5, 5, 6), 18, options={"kernel_size": 3, "iterations": 2})


@pytest.mark.parametrize("case", [IN_PARTS, IN_PARTS.where(variant="hahn"), WHOLE_PASS], ids=str)
def test_any_number_of_cpu_threads(request, case):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    runs = []
    for threads in (1, 2, 7):
        torch.set_num_threads(threads)
        runs.append(case.run(case.tensors()))
    torch.testing.assert_close(runs[1:], runs[:1] * 2, rtol=0, atol=0)


@pytest.mark.slow
def test_any_order_of_blocks_and_warps(monkeypatch):
    runs = []
    for reverse in (False, True):
        host_shim.use_cuda_sources(monkeypatch, reverse=reverse)
        runs.append(CONVOLUTIONAL.run(CONVOLUTIONAL.tensors()))
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("variant", ["gritzman", "hahn"])
def test_a_real_size(device, variant):
    case = Case(
        (8, 16, 16, 8), 16, options={"kernel_size": 3, "stride": 2, "iterations": 2, "variant": variant}
    )
    tensors = case.tensors(device=device)
    assert_accurate(case.run, tensors)
    torch.testing.assert_close(case.run(tensors), case.run(tensors), rtol=0, atol=0)
