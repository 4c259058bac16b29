"""The machine: its description, its precisions, and its peak rates."""

import importlib
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

from harness.timing import Call, time_call

DTYPES = {"float32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_side_stream = cache(torch.cuda.Stream)


def describe(device: torch.device) -> dict[str, str]:
    if device.type == "cuda":
        hardware = f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}"
    else:
        cpuinfo = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
        name, isa = model[1] if model else platform.machine(), torch.backends.cpu.get_cpu_capability()
        hardware = f"{name}, {isa}, {torch.get_num_threads()} threads"
    return {
        "hardware": hardware,
        "torch": torch.__version__,
        "python": platform.python_version(),
    }


def usable_bytes(device: torch.device) -> int:
    """A GPU reports running out of memory, but the host kills the process, so it gets a wide margin."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


@contextmanager
def running_at(precision: str, device: torch.device) -> Iterator[None]:
    """Select the GPU and its precision for matrix products."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    try:
        # Graphs cannot be captured on the default stream, and autograd goes back to each tensor's own.
        with torch.cuda.stream(_side_stream(device) if device.type == "cuda" else None):
            yield
    finally:
        torch.set_float32_matmul_precision(before)


def multiply_add_loop() -> float:
    """Run nothing but float32 multiply-adds on all threads, and return the number of operations.

    The CPU kernels widen half precision, so this loop's rate is their limit at every precision.
    """
    return importlib.import_module("hcapsnet_ext._core").run_multiply_adds(torch.get_num_threads())


def _rate(amount: float, call: Call, device: torch.device) -> float:
    return amount / time_call(call, device, budget=0.1)["seconds"][0]


@cache
def gpu_flops(device: torch.device, precision: str) -> float:
    """Operations a second in a large matrix product, which uses the tensor cores where it may."""
    matrix = torch.randn(8192, 8192, device=device, dtype=DTYPES[precision])
    product = torch.empty_like(matrix)
    return _rate(2 * len(matrix) ** 3, lambda: torch.mm(matrix, matrix, out=product), device)


@cache
def copy_rate(device: torch.device) -> float:
    """Bytes a second that are read and written in a large copy."""
    source = torch.ones(2**28 if device.type == "cuda" else 2**25, device=device)
    copy = torch.empty_like(source)
    return _rate(2 * source.nbytes, lambda: copy.copy_(source), device)
