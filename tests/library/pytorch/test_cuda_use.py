"""Streams, devices and graphs. All but the first two tests need a GPU."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from small_models import DenseWithOptions, Squash, assert_near, assert_same, one_step, step

from hcapsnet_ext import dynamic_routing, squash
from hcapsnet_ext.runtime import binary, devices

LONG_PAUSE = 200_000_000  # GPU clock cycles


def test_a_launch_gets_its_devices_stream_and_restores_the_current_device(monkeypatch):
    current, seen = [0], []

    @contextmanager
    def on_device(device):
        current.append(device)
        try:
            yield
        finally:
            current.pop()

    def failing_launch(problem, device, stream, allocate):
        seen.append((current[-1], device, stream))
        raise RuntimeError("launch failed")

    monkeypatch.setattr(binary, "core", SimpleNamespace(CUDA_VERSION="13.0", squash_cuda=failing_launch))
    monkeypatch.setattr(torch.cuda, "device", on_device)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=100 + device)
    )
    with pytest.raises(RuntimeError, match="launch failed"):
        binary.run("squash", None, 1, None)
    assert (seen, current) == ([(1, 1, 101)], [0])


def test_launches_leaves_out_each_gpus_first_use_check(monkeypatch, request):
    checked = []

    def check(device):
        checked.append(device.index)
        squash(torch.ones(2, 4), backend="native")
        return "", True

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(devices, "_verdicts", {})
    monkeypatch.setattr(devices, "loading_failure", lambda _: ("", False))
    monkeypatch.setattr(devices, "_is_capturing", lambda _: False)
    monkeypatch.setattr(devices, "failed_check", check)
    launches = request.getfixturevalue("launches")
    assert [devices.unsupported_reason("cuda", index) for index in (0, 1)] == ["", ""]
    assert (checked, launches) == ([0, 1], [])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_step_never_waits_for_the_gpu(kind, launches, dtype):
    native, plain = kind.twins(dtype, "cuda")
    inputs = native.sample()
    expected = step(plain, inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step(native, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(results, expected)
    assert launches == one_step(kind)


@pytest.mark.gpu
def test_graph_capture_and_replay(kind, launches):
    native, plain = kind.twins(torch.float32, "cuda")
    static = native.sample()
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(native, static)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        results = step(native, static)
    for _ in range(2):
        inputs = native.sample()
        for target, tensor in zip(static, inputs, strict=True):
            target.copy_(tensor)
        graph.replay()
        assert_same(results, step(plain, inputs))
    assert launches == 2 * one_step(kind)


@pytest.mark.gpu
def test_a_side_stream_orders_the_kernels(kind):
    native, plain = kind.twins(torch.float32, "cuda")
    first, *others = inputs = native.sample()
    late, side = torch.zeros_like(first), torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda.synchronize()
        step(native, [late, *others])  # loading kernels and first allocations may synchronise
        torch.cuda._sleep(LONG_PAUSE)  # a kernel on any other stream would run first, and read zeros
        results = step(native, [late.copy_(first), *others])
    side.synchronize()
    assert_same(results, step(plain, inputs))


@pytest.mark.gpu(count=2)
def test_a_device_other_than_the_current_one(kind, launches):
    native, plain = kind.twins(torch.float32, "cuda:1")
    inputs = native.sample()
    with torch.cuda.device(0):
        results = step(native, inputs)
        assert torch.cuda.current_device() == 0
    assert_same(results, step(plain, inputs))
    assert launches == one_step(kind)


@pytest.mark.gpu
def test_tensors_on_two_devices_are_refused():
    with pytest.raises(ValueError, match="weight is on cpu"):
        dynamic_routing(torch.ones(2, 5, 4, device="cuda"), torch.ones(5, 3, 2, 4))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_cuda_autocast(kind, launches, dtype):
    native, plain = kind.twins(torch.float32, "cuda")
    inputs = native.sample()
    with torch.autocast("cuda", dtype):
        results, expected = step(native, inputs), step(plain, inputs)
    assert results[0].dtype == (torch.float32 if kind is Squash else dtype)
    assert launches == one_step(kind)
    assert_near(results, expected, 16 * torch.finfo(dtype).eps)  # the products are rounded to tf32 as well


@pytest.mark.gpu
def test_offloading_saved_tensors(kind):
    native, plain = kind.twins(torch.float32, "cuda")
    inputs = native.sample()
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        results = step(native, inputs)
    assert_same(results, step(plain, inputs))


@pytest.mark.gpu
def test_inductor_with_cuda_graphs(launches):
    native, plain = DenseWithOptions.twins(torch.float32, "cuda")
    model = torch.compile(native, mode="reduce-overhead", fullgraph=True)
    for _ in range(5):
        inputs = native.sample()
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(step(model, inputs), step(plain, inputs))
    assert 0 < launches.count("backward") < 5  # the later steps were replayed
