"""The compiled module: loads it, or keeps the reason why not, and enters its kernels."""

import hashlib
import importlib
import os
import pkgutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch  # before the module, so that both share one OpenMP runtime
from torch import Tensor

from hcapsnet_ext.runtime import plans

REINSTALL = "run `pip install .` in the project's folder"
_SOURCES = Path(__file__).parents[2] / "csrc"


def hash_sources(folder: Path) -> str:
    """What csrc/core.cmake compiles into the module as SOURCE_HASH."""
    files = sorted(str(file) for file in folder.rglob("*") if file.suffix in (".h", ".cpp", ".cu", ".cuh"))
    digests = (hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in files)
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def _why_not_built(folders: Iterable[str]) -> str:
    """The reason that setup.py left in place of the module, if it left one."""
    for folder in folders:
        if (note := Path(folder, "why_not_built.txt")).is_file():
            return note.read_text(encoding="utf-8")
    return f"the kernels have not been built for this Python; {REINSTALL}"


def _load() -> tuple[Any, str]:
    package = sys.modules["hcapsnet_ext"]
    in_checkout = (_SOURCES / "core.cmake").is_file()
    # Python started in a checkout finds the sources there, and the binary in the installed copy. Elsewhere
    # there is no hash to compare, and another copy's binary could be of another release.
    if in_checkout:
        package.__path__ = pkgutil.extend_path(package.__path__, package.__name__)
    try:
        module = importlib.import_module("hcapsnet_ext._core")
    except ModuleNotFoundError:
        return None, _why_not_built(package.__path__)
    except ImportError as error:
        return None, f"the compiled kernels do not load ({error}); {REINSTALL}"
    if in_checkout and getattr(module, "SOURCE_HASH", None) != hash_sources(_SOURCES):
        return None, f"{module.__file__} was built from another version of the sources; {REINSTALL}"
    return module, ""


core, load_failure = _load()
# The binary's enums, as dictionaries from names to numbers.
DTYPES = {getattr(torch, name): number for name, number in getattr(core, "DTYPES", {}).items()}
ACTIVATIONS: dict[str, int] = getattr(core, "ACTIVATIONS", {})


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


def launch(
    kernel: str,
    like: Tensor,
    tensors: dict[str, Tensor | None],
    results: Iterable[str] = (),
    /,
    **fields: Any,
) -> None:
    """Fill a kernel's problem by name, and run it on the device of ``like``.

    Tensors go as raw pointers to contiguous memory. torch allocates the workspace, on the current stream.
    A kernel that has plans names the ``results`` by which they can be compared.
    """
    alive, pointers = [], {}
    for name, tensor in tensors.items():
        if tensor is not None:
            alive.append(tensor := tensor.contiguous())
            pointers[name] = tensor.data_ptr(), DTYPES[tensor.dtype]
    problem = require().PROBLEMS[kernel](fields, pointers)

    def allocate(size: int) -> int:
        alive.append(like.new_empty(size, dtype=torch.uint8))
        return alive[-1].data_ptr()

    if results and plans.is_tuning(like):

        def run_plan(number: int) -> None:
            problem.plan, held = number, len(alive)
            run(kernel, problem, like.get_device(), allocate)
            del alive[held:]

        offered = dict(getattr(core, kernel + "_plans")(problem, max(like.get_device(), 0)))
        sizes = {name: value for name, value in fields.items() if name not in ("logits", "state_bytes")}
        dtypes = {name: tensor.dtype for name, tensor in tensors.items() if tensor is not None}
        written = [tensor for name in results if (tensor := tensors.get(name)) is not None]
        description = f"{core.SOURCE_HASH} {kernel} {sizes} {dtypes}"
        problem.plan = plans.choose(plans.Pass(offered, description, run_plan, written))
    try:
        run(kernel, problem, like.get_device(), allocate)
    except MemoryError as error:
        raise torch.OutOfMemoryError("CUDA out of memory while starting a capsule kernel") from error


def uses_cpu_kernels(tensor: Tensor) -> bool:
    """The CPU's kernels do some work that a GPU leaves to torch's matrix products."""
    return tensor.is_cpu


def pointer(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), DTYPES[tensor.dtype]


def run(kernel: str, problem: Any, device: int, allocate: Any) -> None:
    """Run a kernel on a CUDA device's current stream, or on the CPU (device -1)."""
    if device < 0:
        # Asked on every call, since new Python threads do not inherit OpenMP's setting.
        getattr(core, kernel + "_cpu")(problem, 1 if _is_forked else torch.get_num_threads(), allocate)
        return
    if not core.CUDA_VERSION:
        raise RuntimeError("this build has no CUDA kernels; `hcapsnet doctor` says how to get them")
    with torch.cuda.device(device):
        stream = torch.cuda.current_stream(device).cuda_stream
        getattr(core, kernel + "_cuda")(problem, device, stream, allocate)
