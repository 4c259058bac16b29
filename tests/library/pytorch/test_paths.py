"""When the reference runs, what is said about it, and the diagnosis."""

import importlib
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from small_models import Dense, assert_falls_back_once, assert_same, step
from torch._subclasses import FakeTensorMode

import hcapsnet_ext
from hcapsnet_ext import (
    build_info,
    dynamic_routing,
    reference,
    route_votes,
    routing_path,
    squash,
)
from hcapsnet_ext.diagnosis import diagnose
from hcapsnet_ext.runtime import binary, devices
from hcapsnet_ext.runtime.backend import MAX_CAPSULE_DIM, MAX_CAPSULES, MAX_PAIRS


@pytest.mark.parametrize(
    ("function", "shapes", "reason"),
    [
        (dynamic_routing, [(2, 3, MAX_CAPSULE_DIM + 1), (3, 2, 2, MAX_CAPSULE_DIM + 1)], "dimen"),
        (dynamic_routing, [(2, 3, 2), (3, 2, MAX_CAPSULE_DIM + 1, 2)], "dimensions"),
        (route_votes, [(2, 3, 2, MAX_CAPSULE_DIM + 1)], "dimensions"),
        (route_votes, [(0, MAX_CAPSULES + 1, 1, 1)], "capsules I or J"),
        (route_votes, [(0, 1, MAX_CAPSULES + 1, 1)], "capsules I or J"),
        (route_votes, [(0, MAX_PAIRS // 2**10 + 1, 2**10, 1)], "pairs"),
    ],
)
def test_sizes_past_the_limits(launches, function, shapes, reason):
    tensors = [torch.randn(shape) for shape in shapes]
    v = assert_falls_back_once(lambda backend: function(*tensors, backend=backend), reason)
    assert_same(v, function(*tensors, backend="reference"))
    assert launches == []


def test_the_largest_capsules_run_natively(launches):
    dim = MAX_CAPSULE_DIM
    u, weight = torch.randn(2, 3, dim).double(), torch.randn(3, 2, dim, dim).double() / dim
    assert_same(dynamic_routing(u, weight), dynamic_routing(u, weight, backend="reference"))
    assert launches == ["forward"]


def test_other_devices(monkeypatch, launches):
    # Tensors can claim a device that this torch lacks, but not be indexed there.
    monkeypatch.setattr(reference, "dynamic_routing", lambda u, weight, **_: ("reference", u.device.type))
    with FakeTensorMode():
        u, weight = torch.empty(2, 5, 4, device="xpu"), torch.empty(5, 3, 2, 4, device="xpu")
        s = assert_falls_back_once(lambda backend: squash(u, backend=backend), "no kernels for xpu")
        assert dynamic_routing(s, weight) == ("reference", "xpu")
    assert assert_falls_back_once(lambda backend: routing_path("mps", backend), "mps") == "reference"
    assert (routing_path("cpu"), routing_path("cpu", "reference"), launches) == ("cpu", "reference", [])


def fail_with(error):
    def import_module(name):
        raise error

    return import_module


@pytest.mark.parametrize(
    ("import_module", "reason"),
    [
        (fail_with(ModuleNotFoundError()), "not been built"),
        (fail_with(ImportError("undefined symbol")), "undefined symbol"),
        (lambda name: SimpleNamespace(SOURCE_HASH="0", __file__="old.so"), "another version"),
    ],
)
def test_a_missing_broken_or_stale_binary(monkeypatch, launches, import_module, reason):
    with monkeypatch.context() as patch:
        patch.setattr(importlib, "import_module", import_module)
        patch.setattr(binary, "_SOURCES", Path(__file__).parents[3] / "csrc")
        core, failure = binary._load()
    monkeypatch.setattr(binary, "core", core)
    monkeypatch.setattr(binary, "load_failure", failure)
    _, plain = Dense.twins()
    inputs = plain.sample()

    def run(backend):
        model = Dense(backend).double()
        model.load_state_dict(plain.state_dict())
        return step(model, inputs)

    assert_same(assert_falls_back_once(run, reason), step(plain, inputs))
    with pytest.raises(RuntimeError, match=reason):
        torch.ops.hcapsnet.squash(inputs[0], "squash", 1.0, 0.0)
    lines, well = diagnose()
    assert not well and reason in lines[-1] and "pip install" in lines[-1]
    assert (build_info()["native"], build_info()["cuda"], launches) == (False, False, [])


@pytest.mark.slow
def test_importing_needs_no_binary_and_loads_no_compiler():
    script = """
import sys, torch
sys.modules["hcapsnet_ext._core"] = None
import hcapsnet_ext
v = hcapsnet_ext.RoutingCapsules(5, 4, 3, 2)(torch.ones(5, 4))
print(v.shape, {"torch._dynamo", "torch.utils.flop_counter"} & set(sys.modules))
from torch.utils.flop_counter import flop_registry
assert torch.ops.hcapsnet.route in flop_registry
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "torch.Size([3, 2]) set()"
    assert "SlowPathWarning" in done.stderr and "not been built" in done.stderr


def test_build_info():
    info = build_info()
    assert info["native"] is True and info["path"] == binary.core.__file__
    assert info["cpu_isa"] in ("baseline", "avx2", "avx512")
    assert info["cuda"] is bool(info["cuda_architectures"]) is (info["cuda_version"] is not None)
    assert bool(info["why_no_cuda"]) is not info["cuda"]


def test_a_build_without_cuda_says_why_and_how_to_get_it(monkeypatch):
    reason = "no nvcc worked: it is 11.5"
    for name, value in {"CUDA_VERSION": "", "CUDA_ARCHITECTURES": "", "WHY_NO_CUDA": reason}.items():
        monkeypatch.setattr(binary.core, name, value, raising=False)
    monkeypatch.setattr(devices, "_verdicts", {})
    advice = f"{reason}.*HCAPSNET_CUDA=pypi pip install"
    assert assert_falls_back_once(lambda backend: routing_path("cuda:0", backend), advice) == "reference"
    assert build_info()["why_no_cuda"] == reason and re.search(advice, "\n".join(diagnose()[0]))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_diagnose_tries_the_kernels(launches, mode):
    with mode():
        lines, well = diagnose()
    assert well and {"forward", "backward", "vote_products"} == set(launches)
    assert any(line.startswith("cpu (") and "agree with the reference" in line for line in lines)


def test_diagnose_notices_wrong_results(monkeypatch):
    run = binary.run

    def run_with_the_wrong_weight(kernel, problem, *more):
        zeros = torch.zeros(2**16, device=more[0] if more[0] >= 0 else "cpu")
        if kernel == "route":
            problem.weight = zeros.data_ptr(), problem.weight[1]
        run(kernel, problem, *more)

    monkeypatch.setattr(binary, "run", run_with_the_wrong_weight)
    lines, well = diagnose()
    assert not well and any("wrong results" in line for line in lines)


def test_the_package_is_marked_as_typed():
    assert Path(hcapsnet_ext.__file__).with_name("py.typed").is_file()
