"""Finds the best nvcc that works here, and prints it for cuda.cmake as JSON, or else why there is none."""

import argparse
import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

OLDEST_MAJOR = 12
USUAL_PLACES = ("usr/local/cuda*/bin/nvcc", "opt/cuda*/bin/nvcc")
# Most mismatches between nvcc, the host compiler and the C library show in these headers.
PROBE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <functional>
__global__ void kernel() {}
int main() { kernel<<<1, 1>>>(); }
"""


class Nvcc(NamedTuple):
    path: Path
    version: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.path} ({'.'.join(map(str, self.version))})"

    @property
    def libraries(self) -> Path:
        """Where NVIDIA's Python packages keep the runtime. Their nvcc looks in lib64."""
        return self.path.resolve().parents[1] / "lib"


class Unusable(Exception):
    pass


def run(*command: str | Path, **variables: str) -> str:
    try:
        finished = subprocess.run(
            command,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
    except OSError as error:
        raise Unusable(error.strerror) from error
    if finished.returncode:
        lines = finished.stdout.strip().splitlines() or [f"exit status {finished.returncode}"]
        first_error = next((line for line in lines if re.search("error|fatal|cannot", line)), lines[0])
        raise Unusable(first_error.rpartition("#error")[2].strip(" -")[:200])
    return finished.stdout


def existing(paths: Iterable[Path]) -> list[Path]:
    found: dict[Path, Path] = {}
    for path in filter(os.path.isfile, paths):
        found.setdefault(path.resolve(), path.absolute())
    return list(found.values())


def named_by_the_user() -> list[Path]:
    compiler = os.environ.get("CUDACXX")
    homes = filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")))
    named = [Path(shutil.which(compiler) or compiler)] if compiler else []
    return existing([*named, *(Path(home, "bin", "nvcc") for home in homes)])


def from_python_packages() -> list[Path]:
    return existing(path for folder in sys.path for path in Path(folder).glob("nvidia/cu*/bin/nvcc"))


def on_the_machine(root: Path = Path("/")) -> list[Path]:
    on_path = [Path(folder, "nvcc") for folder in os.get_exec_path()]
    installed = [path for place in USUAL_PLACES for path in sorted(root.glob(place))]
    return existing([*on_path, *installed, *from_python_packages()])


def driver_major() -> int | None:
    """The latest major version of CUDA whose programs the driver runs."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000 or None


def host_compilers() -> list[str]:
    """The empty name is nvcc's own choice. Systems whose default is too new often have an older g++-N."""
    if named := os.environ.get("CUDAHOSTCXX"):
        return [named]
    paths = existing(path for folder in os.get_exec_path() for path in Path(folder).glob("g++-[1-9][0-9]"))
    return ["", *map(str, sorted(paths, key=lambda path: path.name, reverse=True))]


def identify(path: Path) -> Nvcc:
    release = re.search(r"release (\d+)\.(\d+)", run(path, "--version"))
    if not release:
        raise Unusable("it states no version")
    if int(release[1]) < OLDEST_MAJOR:
        raise Unusable(f"it is {release[1]}.{release[2]}, and the kernels need {OLDEST_MAJOR}.0 or later")
    return Nvcc(path, (int(release[1]), int(release[2])))


def working_host_compiler(nvcc: Nvcc) -> str:
    refusals = []
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.cu")
        source.write_text(PROBE)
        search_path = os.pathsep.join(filter(None, [str(nvcc.libraries), os.environ.get("LIBRARY_PATH")]))
        for host in host_compilers():
            flags = ["-std=c++17", "-arch=sm_80", *(["-ccbin", host] if host else [])]
            try:
                run(nvcc.path, *flags, source, "-o", source.with_suffix(""), LIBRARY_PATH=search_path)
                return host
            except Unusable as refusal:
                refusals.append(refusal)
    raise refusals[0]


def known_architectures(nvcc: Nvcc) -> list[int]:
    return sorted(map(int, re.findall(r"^sm_(\d+)$", run(nvcc.path, "--list-gpu-code"), re.MULTILINE)))


def usual_architectures(known: list[int]) -> list[int]:
    """Code for x.0 also runs on x.y, but 8.6 and 8.9 reach their float32 rate only with their own."""
    wanted = {number for number in known if number in (75, 86, 89) or (number >= 80 and number % 10 == 0)}
    jetson_only = set() if os.uname().machine == "aarch64" else {110}
    return sorted(wanted - jetson_only)


def choose(preferred: list[Path], others: list[Path], driver: int | None) -> dict[str, str]:
    """The first of `preferred` that works; else the newest of `others`, by choice one the driver runs."""
    candidates, faults = [], []
    for path in existing([*preferred, *others]):
        try:
            candidates.append(identify(path))
        except Unusable as fault:
            faults.append(f"{path}: {fault}")
    ranked = sorted(
        candidates,
        key=lambda nvcc: (
            (2,) if nvcc.path in preferred else (not driver or nvcc.version[0] <= driver, *nvcc.version)
        ),
        reverse=True,
    )
    for nvcc in ranked:
        try:
            known = known_architectures(nvcc)
            return {
                "nvcc": str(nvcc.path),
                "host_compiler": working_host_compiler(nvcc),
                "libraries": str(nvcc.libraries),
                "architectures": ";".join(map(str, usual_architectures(known))),
                "known_architectures": ";".join(map(str, known)),
                "faults": "; ".join(faults),
            }
        except Unusable as fault:
            faults.append(f"{nvcc}: {fault}")
    return {"nvcc": "", "faults": "; ".join(faults)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", help="HCAPSNET_CUDA; pypi considers only NVIDIA's Python packages")
    if parser.parse_args().mode == "pypi":
        print(json.dumps(choose(from_python_packages(), [], None)))
    else:
        print(json.dumps(choose(named_by_the_user(), on_the_machine(), driver_major())))


if __name__ == "__main__":
    main()
