"""The compiled module: loads it, or keeps the reason why not, and enters its kernels."""

import importlib
import os
import pkgutil
import sys
from typing import Any

import torch  # before the module, so that both share one OpenMP runtime

INTERFACE = 1  # kInterface in csrc/binding.cpp
REINSTALL = "run `pip install .` in the project's folder"


def _load() -> tuple[Any, str]:
    # Python started in a checkout finds the sources there, and the binary in the installed copy.
    package = sys.modules["hcapsnet_ext"]
    package.__path__ = pkgutil.extend_path(package.__path__, package.__name__)
    try:
        module = importlib.import_module("hcapsnet_ext._core")
    except ModuleNotFoundError:
        return None, f"the kernels have not been built for this Python; {REINSTALL}"
    except ImportError as error:
        return None, f"the compiled kernels do not load ({error}); {REINSTALL}"
    if getattr(module, "INTERFACE", None) != INTERFACE:
        return None, f"{module.__file__} was built from another version of the sources; {REINSTALL}"
    return module, ""


core, load_failure = _load()


def require() -> Any:
    if core is None:
        raise RuntimeError(load_failure)
    return core


def _note_fork() -> None:
    global _is_forked
    _is_forked = True


# OpenMP's threads do not survive a fork, and a child that asked for them would wait for ever.
_is_forked = False
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def run(kernel: str, problem: Any, device: int, *more: Any) -> None:
    """Run "route" or "squash" on a CUDA device's current stream, or on the CPU (device -1)."""
    if device < 0:
        # Asked on every call, since new Python threads do not inherit OpenMP's setting.
        getattr(core, kernel + "_cpu")(problem, 1 if _is_forked else torch.get_num_threads(), *more)
        return
    if not core.CUDA_VERSION:
        raise RuntimeError("this build has no CUDA kernels; `hcapsnet doctor` says how to get them")
    # What torch.cuda.device and torch.cuda.current_stream do, without the objects that they build.
    previous = torch.cuda._exchange_device(device)
    try:
        getattr(core, kernel + "_cuda")(problem, device, torch._C._cuda_getCurrentRawStream(device), *more)
    finally:
        torch.cuda._maybe_exchange_device(previous)
