"""Builds the native module with CMake and ninja. Everything else about the package is in pyproject.toml."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build import build
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
FOLDERS = {"hcapsnet_ext": "hcapsnet_ext", "hcapsnet": "python/hcapsnet"}
CUDA = os.environ.get("HCAPSNET_CUDA") or "auto"
MISSING_TOOL = runpy.run_path(str(ROOT / "cmake/toolchain.py"))["missing_tool"]()
# One minor version, since the parts must match. Before 13.0 the packages hold no nvcc.
NVCC_PACKAGES = [
    f"nvidia-{part}==13.0.*" for part in ("cuda-nvcc", "cuda-crt", "cuda-runtime", "cuda-cccl", "nvvm")
]


class CleanBuild(build):
    def run(self) -> None:
        # setuptools would also pack the modules that an earlier version left there, and they can shadow ours.
        for package in FOLDERS:
            shutil.rmtree(Path(self.build_lib, package), ignore_errors=True)
        super().run()


class BuildWithoutKernels(build_py):
    """pip shows nothing of a build that succeeds, so the package carries the reason to its first use."""

    def run(self) -> None:
        if CUDA in ("1", "pypi"):
            sys.exit(f"HCAPSNET_CUDA={CUDA} asks for the kernels, but {MISSING_TOOL}")
        super().run()
        self.warn(f"leaving out the kernels, because {MISSING_TOOL}")
        packages = ROOT if self.editable_mode else Path(self.build_lib)
        (packages / "hcapsnet_ext/why_not_built.txt").write_text(MISSING_TOOL, encoding="utf-8")


class CMakeBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        import pybind11

        output = Path(self.get_ext_fullpath(extension.name)).resolve().parent
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": output,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "HCAPSNET_CUDA": CUDA,
            "HCAPSNET_CUDA_ARCHITECTURES": os.environ.get("HCAPSNET_CUDA_ARCHITECTURES", ""),
        }
        if processors := re.findall(r"-arch\s+(\S+)", os.environ.get("ARCHFLAGS", "")):
            settings["CMAKE_OSX_ARCHITECTURES"] = ";".join(processors)
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        # An environment that was never activated has its cmake and ninja beside the interpreter.
        search_path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
        environment = {**os.environ, "PATH": search_path}
        # An earlier cache names the tools of a build environment that pip has deleted. The objects can stay.
        Path(self.build_temp, "CMakeCache.txt").unlink(missing_ok=True)
        configure = ["cmake", "-G", "Ninja", "-S", str(ROOT), "-B", self.build_temp, *definitions]
        subprocess.run(configure, check=True, env=environment)
        subprocess.run(["cmake", "--build", self.build_temp], check=True, env=environment)


setup(
    packages=find_namespace_packages(include=["hcapsnet_ext*"]) + find_namespace_packages("python"),
    package_dir=FOLDERS,
    ext_modules=[] if MISSING_TOOL else [Extension("hcapsnet_ext._core", sources=[])],
    setup_requires=NVCC_PACKAGES if CUDA == "pypi" else [],
    cmdclass={
        "build": CleanBuild,
        "build_py": BuildWithoutKernels if MISSING_TOOL else build_py,
        "build_ext": CMakeBuild,
    },
)
