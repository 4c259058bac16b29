"""Choosing where a model runs."""

import re

import torch

from hcapsnet.errors import UsageError, notice
from hcapsnet.formatting import counted
from hcapsnet_ext import routing_path


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device, checked; by default a CUDA GPU if there is one that torch can use."""
    if name is None or name == "auto":
        if not torch.cuda.is_available():
            return torch.device("cpu")
        if reason := _why_torch_cannot_use(torch.cuda.current_device()):
            notice(f"Using the CPU: {reason}.")
            return torch.device("cpu")
        name = "cuda"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UsageError(f"{name!r} is not a device; try cpu, cuda or cuda:1") from error
    if device.type == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    present = accelerator is not None and accelerator.type == device.type
    if not present or (device.index or 0) >= torch.accelerator.device_count():
        raise UsageError(f"device {device} is not available here; `hcapsnet doctor` says what is")
    index = torch.accelerator.current_device_index() if device.index is None else device.index
    if device.type == "cuda" and (reason := _why_torch_cannot_use(index)):
        raise UsageError(f"{reason}, or pass --device cpu")
    return torch.device(device.type, index)


def _why_torch_cannot_use(gpu: int) -> str | None:
    """Machine code (sm) runs on later GPUs of its own generation, and PTX (compute) on all later ones."""
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    if not built:  # as under ROCm
        return None
    major, minor = torch.cuda.get_device_capability(gpu)
    for kind, number in built:
        if int(number) <= 10 * major + minor and (kind == "compute" or int(number) // 10 == major):
            return None
    return (
        f"this build of torch has no code for the {torch.cuda.get_device_name(gpu)} (sm_{major}{minor}); "
        "install one that has"
    )


def check_backend(device: torch.device, backend: str) -> None:
    try:
        routing_path(device, backend)
    except (RuntimeError, ValueError) as error:
        raise UsageError(str(error)) from error


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu ({counted(torch.get_num_threads(), 'thread')})" if device.type == "cpu" else str(device)
