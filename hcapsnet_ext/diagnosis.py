"""What was built, and what will run on this machine."""

import shutil
import sys
from typing import Any

import torch

from hcapsnet_ext.runtime import binary
from hcapsnet_ext.runtime.backend import unsupported_device
from hcapsnet_ext.runtime.devices import NVCC_ADVICE, failed_check


def build_info() -> dict[str, Any]:
    """Describe the compiled kernels.

    Returns:
        A dictionary. `native` says whether the kernels are loaded, and `path` gives their file. `cuda`,
        `cuda_version`, `cuda_architectures` and `why_no_cuda` describe the GPU build. `cpu_isa` names the
        instruction set in use, and `cpu_threaded` says whether the kernels use torch's threads. Without
        kernels, every value is False, None or empty.

    Examples:
        >>> "cpu_isa" in build_info()
        True
    """
    core = binary.core
    built = core is not None
    architectures = core.CUDA_ARCHITECTURES if built else ""
    return {
        "native": built,
        "path": core.__file__ if built else None,
        "cuda": bool(architectures),
        "cuda_version": core.CUDA_VERSION if architectures else None,
        "cuda_architectures": architectures.split(",") if architectures else [],
        "why_no_cuda": core.WHY_NO_CUDA if built and not architectures else None,
        "cpu_isa": core.instruction_set() if built else None,
        "cpu_threaded": built and core.is_threaded(),
    }


def diagnose() -> tuple[list[str], bool]:
    """Lines for a person to read, and whether every device here runs the kernels correctly."""
    torch_cuda = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    lines = [f"Python {sys.version.split()[0]}, torch {torch.__version__} ({torch_cuda})"]
    info = build_info()
    if not info["native"]:
        return [*lines, f"PROBLEM: {binary.load_failure}"], False

    threads = (
        f"{torch.get_num_threads()} threads" if info["cpu_threaded"] else "one thread (torch has no OpenMP)"
    )
    cuda = (
        f"nvcc {info['cuda_version']}, for {', '.join(info['cuda_architectures'])}"
        if info["cuda"]
        else f"not built ({info['why_no_cuda']}). {NVCC_ADVICE}"
    )
    lines += [f"Kernels: {info['path']}", f"CUDA kernels: {cuda}"]
    names = {torch.device("cpu"): f"{info['cpu_isa']}, {threads}"}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        names[torch.device("cuda", index)] = torch.cuda.get_device_name(index)

    well = True
    for device, name in names.items():
        problem = unsupported_device(device.type, device.index) or failed_check(device)[0]
        verdict = f"PROBLEM: {problem}" if problem else "native kernels, which agree with the reference"
        lines.append(f"{device} ({name}): {verdict}")
        well = well and not problem
    if len(names) == 1:
        advice = "; for the NVIDIA driver here, install a CUDA build of torch that it supports"
        lines.append("GPU: torch sees none" + (advice if shutil.which("nvidia-smi") else ""))
    return lines, well
