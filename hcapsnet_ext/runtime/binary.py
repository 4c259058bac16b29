"""The compiled module: loads it, or keeps the reason why not, and enters its kernels."""

import hashlib
import importlib
import os
import pkgutil
import sys
from collections.abc import Callable, Collection, Iterable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch  # before the module, so that both share one OpenMP runtime
from torch import Tensor

from hcapsnet_ext.runtime import plans
from hcapsnet_ext.runtime.precision import HALF_DTYPES, user_allows_tf32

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


class Kernel:
    """A kernel's problem, filled with its sizes and options. Each call adds only its tensors' addresses.

    Args:
        like: a tensor on the device where the kernel runs.
        strided: the tensors whose strides the fields describe. The others are made contiguous.
        compared: for a kernel that has plans, the results by which two of them can be compared.
        precision: for a kernel that multiplies matrices, the dtype of its results.
    """

    def __init__(
        self,
        name: str,
        like: Tensor,
        fields: dict[str, Any],
        *,
        strided: tuple[str, ...] = (),
        compared: Collection[str] = (),
        precision: torch.dtype | None = None,
    ) -> None:
        self._name, self._fields, self._strided, self._compared = name, fields, strided, compared
        self._index, self._precision, self._is_on_cpu = like.get_device(), precision, uses_cpu_kernels(like)
        # torch allocates the workspace, on the current stream.
        self._allocate = partial(torch.empty, dtype=torch.uint8, device=like.device)
        self._problem = require().PROBLEMS[name]()
        for field, value in fields.items():
            setattr(self._problem, field, value)
        if precision is not None:
            self._problem.precision = DTYPES[precision]

    def __call__(self, **tensors: Tensor | None) -> None:
        problem = self._problem.with_tensors(tensors, self._strided, DTYPES)
        if not self._is_on_cpu:
            self._choose_arithmetic_and_plan(problem, tensors)
        try:
            run(self._name, problem, self._index, self._allocate)
        except MemoryError as error:
            raise torch.OutOfMemoryError("CUDA out of memory while starting a capsule kernel") from error

    def _choose_arithmetic_and_plan(self, problem: Any, tensors: dict[str, Tensor | None]) -> None:
        is_trial = plans.trial.turn is not None
        if self._precision is not None:
            problem.allow_tf32 = self._precision in HALF_DTYPES or (not is_trial and user_allows_tf32())
        if not self._compared or not (is_trial or plans.is_tuning()):
            return
        offered = dict(getattr(core, self._name + "_plans")(problem, max(self._index, 0)))
        if is_trial:
            problem.plan = plans.trial.choose(offered)
            return

        def run_plan(number: int) -> None:
            problem.plan = number
            run(self._name, problem, self._index, self._allocate)

        given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        sizes = {name: value for name, value in self._fields.items() if name != "state_bytes"}
        dtypes = {name: tensor.dtype for name, tensor in given.items()}
        description = f"{core.SOURCE_HASH} {self._name} {sizes} {dtypes} {problem.allow_tf32}"
        written = [given[name] for name in self._compared if name in given]
        problem.plan = plans.choose(plans.Pass(offered, description, run_plan, written))


def uses_cpu_kernels(tensor: Tensor) -> bool:
    """The CPU's kernels do some work that a GPU leaves to torch's matrix products."""
    return tensor.is_cpu


def run(kernel: str, problem: Any, device: int, allocate: Callable[[int], Tensor]) -> None:
    """Run a kernel on a CUDA device's current stream, or on the CPU (device -1)."""
    if device < 0:
        # Asked on every call, since new Python threads do not inherit OpenMP's setting.
        return getattr(core, kernel + "_cpu")(problem, 1 if _is_forked else torch.get_num_threads(), allocate)
    if not core.CUDA_VERSION:
        raise RuntimeError("this build has no CUDA kernels; `hcapsnet doctor` says how to get them")
    with nullcontext() if torch.cuda.current_device() == device else torch.cuda.device(device):
        stream = torch.cuda.current_stream(device).cuda_stream
        return getattr(core, kernel + "_cuda")(problem, device, stream, allocate)
