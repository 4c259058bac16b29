"""A GPU's kernels are compared with the reference at first use. Here the host shim plays the GPU."""

from contextlib import nullcontext
from itertools import islice

import host_shim
import pytest
import torch
from small_models import Dense, assert_falls_back_once, assert_same, step
from torch.utils.checkpoint import checkpoint

from hcapsnet_ext import SlowPathWarning, routing_path
from hcapsnet_ext.ops import first_use
from hcapsnet_ext.runtime import backend, binary, devices, self_check

pytestmark = pytest.mark.slow


class Gpu:
    capability, is_capturing, checks = (9, 0), False, 0


@pytest.fixture
def gpu(monkeypatch):
    """CPU tensors pass for those of a GPU that has not been used yet."""
    gpu, mismatch = Gpu(), self_check.mismatch

    def check_on_the_shim(device):
        gpu.checks += 1
        return mismatch(torch.device("cpu"))

    host_shim.use_cuda_sources(monkeypatch)
    monkeypatch.setattr(backend, "device_type_of", lambda _: "cuda")
    monkeypatch.setattr(torch.Tensor, "get_device", lambda _: 0)
    monkeypatch.setattr(self_check, "mismatch", check_on_the_shim)
    monkeypatch.setattr(
        self_check, "families", [lambda: islice(first_use._dynamic_routing(), 4, 5)]
    )  # for speed
    monkeypatch.setattr(devices, "_verdicts", {})
    monkeypatch.setattr(devices, "_sees_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: gpu.capability)
    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())
    monkeypatch.setattr(devices, "_is_capturing", lambda _: gpu.is_capturing)
    yield gpu
    host_shim.configure()


def stepper():
    """A function that trains one model on the backend that it is given, and the right results."""
    native, plain = Dense.twins(torch.float32)
    inputs = native.sample()

    def run(backend):
        native.layer.backend = backend
        return step(native, inputs)

    return run, step(plain, inputs)


def test_sound_kernels_are_checked_once_and_used(gpu):
    run, expected = stepper()
    random_state = torch.get_rng_state()
    for _ in range(2):
        assert_same(run("auto"), expected)
        assert host_shim.configure() > 0
    assert gpu.checks == 1 and torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("distortion", [1.1, float("nan")])
def test_wrong_kernels_are_not_used(gpu, distortion):
    run, expected = stepper()
    host_shim.configure(distortion=distortion)
    assert_same(assert_falls_back_once(run, "wrong results on cuda:0"), expected)
    assert gpu.checks == 1
    with pytest.raises(RuntimeError, match="wrong results"):  # as a stored program would call it
        torch.ops.hcapsnet.squash(torch.ones(3), "squash", 1.0, 0.0)


def spoil_launches(monkeypatch, kernel, before=lambda tensors: None, after=lambda tensors: None):
    def launch_and_spoil(self, launch=binary.Kernel.__call__, **tensors):
        if self._name == kernel:
            before(tensors)
        launch(self, **tensors)
        if self._name == kernel:
            after(tensors)

    monkeypatch.setattr(binary.Kernel, "__call__", launch_and_spoil)


RESULTS = {
    "route": ["v", "grad_u", "grad_weight", "grad_bias", "grad_logits", "weight_right"],
    "em_route": ["v", "act", "grad_u", "grad_a", "grad_weight", "grad_betas"],
    "vote_products": ["by_plane", "by_capsules", "by_u", "by_weight"],
    "softmax": ["result"],
    "squash": ["result"],
}


@pytest.mark.parametrize(
    ("kernel", "result"), [(kernel, name) for kernel in RESULTS for name in RESULTS[kernel]]
)
def test_any_one_wrong_result_is_noticed(monkeypatch, kernel, result):
    if result == "weight_right":  # which only a GPU's kernels write
        host_shim.use_cuda_sources(monkeypatch)
    spoil_launches(
        monkeypatch, kernel, after=lambda given: given.get(result) is None or given[result].mul_(1.02)
    )
    assert "is off by" in self_check.mismatch(torch.device("cpu"))


@pytest.mark.parametrize("argument", ["grad_v", "grad_act", "offsets"])
def test_em_kernels_that_ignore_an_argument_are_noticed(monkeypatch, argument):
    def ignore(tensors):
        if argument in tensors:
            tensors[argument] = torch.zeros_like(tensors[argument])

    spoil_launches(monkeypatch, "em_route", before=ignore)
    assert self_check.mismatch(torch.device("cpu")).startswith("EM routing")


def test_zeros_never_agree_with_zeros(monkeypatch):
    case = self_check.Case(
        "nothing", [torch.zeros(3).double()], [torch.float32], lambda x: [x], lambda x: [x]
    )
    monkeypatch.setattr(self_check, "families", [lambda: [case]])
    assert self_check.mismatch(torch.device("cpu")).startswith("nothing")


def launched_by_the_check(monkeypatch, chip):
    host_shim.use_cuda_sources(monkeypatch, gpu=chip)
    before = host_shim.launches_by_kernel()
    assert self_check.mismatch(torch.device("cpu")) == ""
    return set(host_shim.launches_by_kernel() - before)


@pytest.mark.parametrize("chip", ["H100", "RTX 4090", "T4"])
@pytest.mark.parametrize("allows_tf32", [False, True])
def test_the_check_launches_every_kernel_that_a_gpu_can_run(monkeypatch, chip, allows_tf32):
    monkeypatch.setattr(binary, "user_allows_tf32", lambda: allows_tf32)
    usable = {
        name
        for name in host_shim.launches_by_kernel()
        if chip != "T4" or not ("Tf32<" in name or "Half<" in name)  # which need tensor cores
    }
    assert len(usable) > 50 and launched_by_the_check(monkeypatch, chip) == usable


def test_a_failed_launch_is_named(gpu, monkeypatch):
    run, expected = stepper()
    monkeypatch.setattr(binary.core, "cuda_obstacle", lambda _: ("", False))
    host_shim.configure(error=701)
    assert_same(assert_falls_back_once(run, "fail on cuda:0.*error 701"), expected)
    assert gpu.checks == 1


def test_unchecked_kernels_are_not_captured(gpu):
    run, expected = stepper()
    gpu.is_capturing = True
    assert_same(assert_falls_back_once(run, "inside a graph capture"), expected)
    assert gpu.checks == 0
    gpu.is_capturing = False
    run("native")
    assert gpu.checks == 1


@pytest.mark.parametrize("kernels_load", [False, True])
def test_a_lack_of_memory_is_not_remembered(gpu, monkeypatch, kernels_load):
    run, expected = stepper()
    if kernels_load:
        monkeypatch.setattr(binary.core, "cuda_obstacle", lambda _: ("", False))
    host_shim.configure(error=host_shim.OUT_OF_MEMORY)
    with pytest.warns(SlowPathWarning, match="no memory" if kernels_load else "error 2") as said:
        run("auto")
    assert "driver" not in str(said[0].message)
    host_shim.configure()
    assert_same(run("native"), expected)


def test_a_launch_without_memory_raises_torchs_error(gpu):
    run, _ = stepper()
    run("native")
    host_shim.configure(error=host_shim.OUT_OF_MEMORY)
    with pytest.raises(torch.OutOfMemoryError):
        run("native")


def test_a_driver_that_is_too_old_is_remembered(gpu):
    host_shim.configure(error=host_shim.DRIVER_TOO_OLD)
    assert_falls_back_once(lambda backend: routing_path("cuda:0", backend), "error 35; update the driver")
    host_shim.configure()
    assert routing_path("cuda:0") == "reference"


def test_an_old_gpu(gpu):
    gpu.capability = (7, 0)
    assert_falls_back_once(lambda backend: routing_path("cuda:0", backend), r"this GPU has 7\.0")
    assert gpu.checks == 0


def test_a_build_without_cuda(gpu, monkeypatch):
    monkeypatch.setattr(binary.core, "CUDA_VERSION", "")
    monkeypatch.setattr(binary.core, "WHY_NO_CUDA", "no nvcc was found", raising=False)
    assert_falls_back_once(lambda backend: routing_path("cuda:0", backend), "no CUDA kernels")


def under_autocast(model, u):
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        return model(u)


FIRST_CALLS = {
    "autocast": under_autocast,
    "checkpoint": lambda model, u: checkpoint(model, u, use_reentrant=False)[0].sum().backward(),
    "torch.func": lambda model, u: torch.func.vmap(torch.func.grad(lambda u: model(u)[0].sum()))(u),
    "export": lambda model, u: torch.export.export(model, (u,)),
}


@pytest.mark.parametrize("name", FIRST_CALLS)
def test_the_callers_modes_do_not_reach_the_check(gpu, name):
    native, _ = Dense.twins(torch.float32)
    FIRST_CALLS[name](native, *native.sample())
    assert gpu.checks == 1 and devices._verdicts == {0: ""}


@pytest.mark.gpu
def test_a_real_gpu_passes():
    assert devices.failed_check(torch.device("cuda", 0)) == ("", True)
