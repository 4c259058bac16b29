"""Whether the kernels can run on a device, and give right results there."""

import torch

from hcapsnet_ext.runtime import binary, self_check

NVCC_ADVICE = (
    "`HCAPSNET_CUDA=pypi pip install .` builds them with NVIDIA's nvcc from PyPI, for driver 580 or later; "
    "with an older driver, install a CUDA 12 toolkit and run `HCAPSNET_CUDA=1 pip install .`"
)
_UNCHECKED = (
    "the kernels' first use on this GPU is inside a graph capture, where they cannot be checked; "
    "warm up first, or call hcapsnet_ext.routing_path(device)"
)

# Each GPU's lasting reason not to run the kernels, which is empty once they have passed their check.
_verdicts: dict[int, str] = {}


def unsupported_reason(device_type: str, index: int | None) -> str:
    """Why the kernels cannot run on a device; empty if they can. The first use of a GPU checks them."""
    if device_type not in ("cpu", "cuda", "meta"):
        return f"there are no kernels for {device_type} devices"
    if binary.core is None:
        return binary.load_failure
    if device_type != "cuda":
        return ""
    if index is None:
        index = torch.cuda.current_device() if torch.cuda.is_available() else 0
    if index in _verdicts:
        return _verdicts[index]
    cause, lasts = loading_failure(index)
    if not cause:
        cause, lasts = (
            (_UNCHECKED, False) if _is_capturing(index) else failed_check(torch.device("cuda", index))
        )
    if lasts:
        _verdicts[index] = cause
    return cause


def loading_failure(index: int) -> tuple[str, bool]:
    """Why a GPU cannot load the kernels, if it cannot, and whether that will last."""
    if binary.core is None:
        return binary.load_failure, True
    if not binary.core.CUDA_VERSION:
        return f"this build has no CUDA kernels ({binary.core.WHY_NO_CUDA}). {NVCC_ADVICE}", True
    if not _sees_gpu():
        return "torch sees no NVIDIA GPU", True
    major, minor = torch.cuda.get_device_capability(index)
    if (major, minor) < (7, 5):
        return f"the kernels need compute capability 7.5 or later, and this GPU has {major}.{minor}", True
    with torch.cuda.device(index):
        failure, lasts = binary.core.cuda_obstacle(index)
    advice = f"update the driver to one for CUDA {binary.core.CUDA_VERSION}, or reinstall with an older nvcc"
    return (f"{failure}; {advice}" if lasts else failure), lasts


def failed_check(device: torch.device) -> tuple[str, bool]:
    """How the kernels depart from the reference, if they do, and whether the verdict lasts."""
    try:
        mismatch = self_check.mismatch(device)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        if isinstance(error, torch.OutOfMemoryError) or "out of memory" in cause:
            return "there was no memory to check the kernels", False
        return f"the kernels fail on {device} ({cause}); please report this", True
    return mismatch and f"the kernels give wrong results on {device} ({mismatch}); please report this", True


def _sees_gpu() -> bool:
    return torch.version.cuda is not None and torch.cuda.is_available()  # a ROCm build has no CUDA version


def _is_capturing(index: int) -> bool:
    with torch.cuda.device(index):
        return torch.cuda.is_current_stream_capturing()
