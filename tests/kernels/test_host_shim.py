"""That the shim's tests reach every CUDA kernel, and that its simulated failures work."""

import json
import os
import subprocess
import sys
from pathlib import Path

import host_shim
import pytest
import torch
from routing_cases import Case, assert_accurate

pytestmark = pytest.mark.slow


def test_an_accuracy_case_launches_every_kernel(tmp_path):
    census = tmp_path / "census.json"
    search_path = os.pathsep.join([str(Path(host_shim.__file__).parent), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "pytest", "-q", "-n0", "-p", "kernel_census", f"--census={census}"]
    subprocess.run(
        [*command, Path(__file__).parent], env={**os.environ, "PYTHONPATH": search_path}, check=True
    )
    kernels = json.loads(census.read_text())
    assert kernels["checked"]
    assert not kernels["unchecked"], "\n".join(kernels["unchecked"])


@pytest.mark.parametrize("form", ["dense", "per-output"])
def test_distorted_results_are_wrong(monkeypatch, form):
    case = Case((3, 9, 8, 3, 16), form=form)
    host_shim.use_cuda_sources(monkeypatch, distortion=1.1)
    with pytest.raises(AssertionError, match="error"):
        assert_accurate(case.run, case.tensors(torch.float32))


@pytest.mark.parametrize(
    ("error", "lasts"),
    [
        (host_shim.DRIVER_TOO_OLD, True),
        (host_shim.NO_KERNEL_IMAGE, True),
        (host_shim.UNSUPPORTED_PTX, True),
        (host_shim.OUT_OF_MEMORY, False),
    ],
)
def test_an_obstacle_says_whether_it_lasts(error, lasts):
    host_shim.configure(error=error)
    assert host_shim.module().cuda_obstacle(0) == (
        f"CUDA error in capsule routing: simulated error {error}",
        lasts,
    )
    host_shim.configure()
    assert host_shim.module().cuda_obstacle(0) == ("", False)
