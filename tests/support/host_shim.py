"""Builds the CUDA sources for the host, and puts that build in the native module's place."""

import ctypes
import functools
import importlib.util
import os
import subprocess
import sys
import sysconfig
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import filelock
import pybind11

from hcapsnet_ext.runtime import binary, cache

SOURCE = Path(__file__).parent / "shim"
SANITIZED = bool(os.environ.get("HCAPSNET_TEST_SANITIZED"))
OUT_OF_MEMORY, DRIVER_TOO_OLD, NO_KERNEL_IMAGE, UNSUPPORTED_PTX = 2, 35, 209, 222


class Gpu(NamedTuple):
    processors: int
    capability: int
    shared_per_block: int
    shared_per_processor: int
    warps_per_processor: int
    blocks_per_processor: int


GPUS = {
    "T4": Gpu(40, 75, 64 * 1024, 64 * 1024, 32, 16),
    "A100": Gpu(108, 80, 163 * 1024, 164 * 1024, 64, 32),
    "RTX 3090": Gpu(82, 86, 99 * 1024, 100 * 1024, 48, 16),
    "RTX 4090": Gpu(128, 89, 99 * 1024, 100 * 1024, 48, 24),
    "H100": Gpu(132, 90, 227 * 1024, 228 * 1024, 64, 32),
}


def binary_path(sanitized):
    # CMake's cache cannot change from one Python to another.
    name = f"{'shim-sanitized' if sanitized else 'shim'}-{sys.implementation.cache_tag}"
    folder = SOURCE.parents[2] / "build" / name
    return folder / ("_core" + sysconfig.get_config_var("EXT_SUFFIX"))


def build(sanitized):
    folder = binary_path(sanitized).parent
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    configure = ["cmake", "-G", "Ninja", "-S", SOURCE, "-B", folder, f"-DSANITIZE={sanitized}"]
    configure += [f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / "lock"):  # test workers share the build
        for command in (configure, ["cmake", "--build", folder]):
            subprocess.run(command, check=True, env={**os.environ, "PATH": search_path})


@functools.cache
def module():
    if not SANITIZED:  # else the process that started this one has built it
        build(sanitized=False)
    spec = importlib.util.spec_from_file_location("shim._core", binary_path(SANITIZED))
    core = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(core)
    return core


@functools.cache
def controls():
    library = ctypes.CDLL(module().__file__)
    library.list_kernels.restype = library.record_launches.restype = ctypes.c_char_p
    return library


def configure(gpu="H100", processors=None, reverse=False, executes=True, error=0, distortion=1.0):
    """Set how grids run, and return the number of launches since the last call.

    Every launch fails with the CUDA code ``error``, unless that is 0. ``distortion`` multiplies each matrix
    product and each exponential's argument, so anything but 1 gives wrong results.
    """
    chip = GPUS[gpu]
    shared_per_block = chip.shared_per_block - 2048  # as hardware.cuh has it
    device = (processors or chip.processors, chip.capability, shared_per_block, chip.shared_per_processor)
    settings = (reverse, executes, error, ctypes.c_double(distortion))
    return controls().configure_shim((ctypes.c_int * 4)(*device), *settings)


def launches_by_kernel():
    """Every compiled kernel's name, and its launches in this process."""
    lines = (line.split(" ", 1) for line in controls().list_kernels().decode().splitlines())
    return Counter({name.replace("hcaps::cuda::", ""): int(count) for count, name in lines})


def use_cuda_sources(monkeypatch, **settings):
    """Send CPU tensors through the CUDA kernels."""
    core = module()
    configure(**settings)
    monkeypatch.setattr(binary, "core", core)
    monkeypatch.setattr(cache, "entries", {})
    monkeypatch.setattr(binary, "uses_cpu_kernels", lambda tensor: False)
    monkeypatch.setattr(
        binary, "run", lambda kernel, problem, _, *more: getattr(core, kernel + "_cuda")(problem, 0, 0, *more)
    )
