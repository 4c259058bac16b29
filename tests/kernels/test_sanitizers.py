"""The kernel tests again, under tools that see a stray access even when the result is right."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import host_shim
import pytest
import test_blocks
import test_em
import torch
from test_accuracy import AWKWARD

from hcapsnet_ext import build_info, softmax_coupling, squash

pytestmark = pytest.mark.slow

FILES = [str(Path(__file__).with_name(f"test_{name}.py")) for name in ("accuracy", "faults", "blocks", "em")]
SUPPORT = str(Path(host_shim.__file__).parent)
CHOSEN = "(awkward or random or squash or layout)"


def assert_succeeds(command, **environment):
    finished = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True)
    output = finished.stdout
    assert finished.returncode == 0, (
        f"{output[:4000]}\n[...]\n{output[4000:][-4000:]}{finished.stderr[:6000]}"
    )
    return output


def gcc_library(name):
    return subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()


def test_address_sanitizer():
    if sys.platform != "linux" or not Path(gcc_library("libasan.so")).is_file():
        pytest.skip("needs GCC's AddressSanitizer on Linux")
    host_shim.build(sanitized=True)
    selection = [*FILES, "-k", f"{CHOSEN} and (wide-lanes or shim-reversed)"]
    output = assert_succeeds(
        [sys.executable, "-m", "pytest", "-qx", "-n0", "--capture=sys", *selection],
        HCAPSNET_TEST_SANITIZED="1",
        LD_PRELOAD=f"{gcc_library('libasan.so')} {gcc_library('libstdc++.so')}",
        ASAN_OPTIONS="detect_leaks=0:detect_odr_violation=0:malloc_context_size=0",
    )
    assert " passed" in output and " skipped" not in output


def results_of_a_few_cases(device):
    """The kernels alone: under initcheck, the reference's library calls would be slow and judged too."""
    for number, case in enumerate(AWKWARD):
        for dtype in (torch.float32, (torch.bfloat16, torch.float16, torch.float64)[number % 3]):
            tensors = case.tensors(dtype, device)
            yield case, case.run(tensors)
            for name, function in (("s", squash), ("logits", softmax_coupling)):
                yield function, test_blocks.with_gradients(function)({name: tensors["grad_v"]}, "native")
    for block in test_blocks.BLOCKS:
        for sizes, matrix_pose in (((35, 11, 8, 3, 16), False), ((5, 6, 3, 18, 3), True)):
            tensors = test_blocks.make(block, sizes, torch.float32, device, matrix_pose=matrix_pose)
            yield block, test_blocks.with_gradients(block, matrix_pose=matrix_pose)(tensors, "native")
    for case in test_em.AWKWARD:
        yield case, case.run(case.tensors(device=device))


def run_a_few_cases(device):
    for case, results in results_of_a_few_cases(device):
        for result in results.values():
            assert result.cpu().isfinite().all(), case  # the copy shows initcheck an unwritten element
    print("all cases ran")


def assert_few_cases_pass(prefix, device):
    output = assert_succeeds(
        [*prefix, sys.executable, __file__, device],
        PYTHONPATH=os.pathsep.join(filter(None, [SUPPORT, os.environ.get("PYTHONPATH")])),
        PYTORCH_NO_CUDA_MEMORY_CACHING="1",  # so that each tensor's end is an allocation's end
    )
    assert "cases ran" in output


def compute_sanitizer(tool):
    """The start of a command line. It skips the test where the tool fails on torch alone."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if not program:
        pytest.skip("compute-sanitizer is neither on PATH nor in CUDA_HOME")
    # Libraries probe the driver with calls that may fail. A failed call of ours raises.
    command = [program, "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    probe = [sys.executable, "-c", "import torch; torch.ones(1, device='cuda').item()"]
    finished = subprocess.run([*command, *probe], capture_output=True, text=True)
    if finished.returncode:
        lines = (line.strip("= ") for line in (finished.stdout + finished.stderr).splitlines())
        reason = next((line for line in lines if line not in ("", "COMPUTE-SANITIZER")), "it gave no reason")
        pytest.skip(f"compute-sanitizer cannot attach: {reason}")
    return command


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "initcheck"])
def test_compute_sanitizer(tool):
    assert b"_ZN5hcaps" in Path(build_info()["path"]).read_bytes(), "the filter would match no kernel"
    # initcheck has to watch torch's kernels too, since they write the inputs.
    only_ours = [] if tool == "initcheck" else ["--kernel-name", "kns=hcaps"]
    assert_few_cases_pass([*compute_sanitizer(tool), *only_ours], "cuda")


def test_the_cases_for_compute_sanitizer_run_on_a_cpu():
    assert_few_cases_pass([], "cpu")


def test_a_compute_sanitizer_that_cannot_attach_skips_with_its_reason(tmp_path, monkeypatch):
    lines = "echo ========= COMPUTE-SANITIZER; echo ========= Error: Device not supported; exit 1"
    (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{lines}\n")
    (tmp_path / "compute-sanitizer").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(pytest.skip.Exception, match="cannot attach: Error: Device not supported"):
        compute_sanitizer("memcheck")


if __name__ == "__main__":
    run_a_few_cases(sys.argv[1])
