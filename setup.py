"""Builds the native module with CMake and ninja. Everything else about the package is in pyproject.toml."""

import os
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


class CMakeBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        import pybind11

        output = Path(self.get_ext_fullpath(extension.name)).resolve().parent
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": output,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "HCAPSNET_CUDA": os.environ.get("HCAPSNET_CUDA") or "auto",
            "HCAPSNET_CUDA_ARCHITECTURES": os.environ.get("HCAPSNET_CUDA_ARCHITECTURES", ""),
        }
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        # An environment that was never activated has its cmake and ninja beside the interpreter.
        search_path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
        environment = {**os.environ, "PATH": search_path}
        # --fresh, because an earlier cache names the tools of a build environment that pip has deleted.
        configure = ["cmake", "--fresh", "-G", "Ninja", "-S", str(ROOT), "-B", self.build_temp, *definitions]
        subprocess.run(configure, check=True, env=environment)
        subprocess.run(["cmake", "--build", self.build_temp], check=True, env=environment)


setup(
    packages=find_packages(include=["hcapsnet_ext*"]) + find_packages("python"),
    package_dir={"hcapsnet_ext": "hcapsnet_ext", "hcapsnet": "python/hcapsnet"},
    ext_modules=[Extension("hcapsnet_ext._core", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
