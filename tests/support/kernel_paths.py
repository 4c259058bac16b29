"""The `path` fixture: a test runs on each path that this machine has, with fresh memory set to NaN."""

from dataclasses import dataclass

import host_shim
import pytest
import torch

from hcapsnet_ext.runtime import binary, cache

ON_THE_HOST = ["baseline", "avx2", "avx512", "wide-lanes", "shim", "shim-reversed", "shim-t4"]
PATHS = [*ON_THE_HOST, pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The emulated paths are slow, and compiling them takes minutes."""
    for item in items:
        name = item.callspec.params.get("path") if hasattr(item, "callspec") else None
        if isinstance(name, str) and name.startswith(("shim", "wide-lanes")):
            item.add_marker(pytest.mark.slow)


@dataclass
class Path:
    name: str
    device: str
    has_tensor_cores: bool
    is_emulated: bool


@pytest.fixture
def poisoned_memory(monkeypatch):
    """In deterministic mode torch fills empty tensors with NaN, and bytes with 0xff, which is NaN too."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert torch.empty(1).isnan()
    yield
    torch.use_deterministic_algorithms(before)


@pytest.fixture(params=PATHS)
def path(request, monkeypatch, poisoned_memory):
    name = request.param
    core = binary.require()
    chosen = core.instruction_set()
    if name == "shim":
        host_shim.use_cuda_sources(monkeypatch)
    elif name == "shim-reversed":  # a small chip also takes other branches of the launch plan
        host_shim.use_cuda_sources(monkeypatch, reverse=True, processors=1)
    elif name == "shim-t4":
        host_shim.use_cuda_sources(monkeypatch, gpu="T4", processors=4)
    elif name == "wide-lanes":
        monkeypatch.setattr(binary, "core", host_shim.module())
        monkeypatch.setattr(cache, "entries", {})
    elif name in core.instruction_sets():
        core.use_instruction_set(name)
    elif name != "cuda":
        pytest.skip(f"this processor has no {name}")
    emulated = name.startswith("shim")
    on_gpu = name == "cuda"
    has_tensor_cores = (
        torch.cuda.get_device_capability()[0] >= 8 if on_gpu else emulated and name != "shim-t4"
    )
    yield Path(name, "cuda" if on_gpu else "cpu", has_tensor_cores, emulated)
    core.use_instruction_set(chosen)
