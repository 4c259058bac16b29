"""What a source archive and a wheel hold, and what importing the library pulls in."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NEEDED_TO_BUILD = [
    "cmake",
    "csrc",
    "hcapsnet_ext",
    "python",
    "CMakeLists.txt",
    "setup.py",
    "pyproject.toml",
    "README.md",
    "LICENSE",
]


def copy_sources(folder):
    for name in [*NEEDED_TO_BUILD, "MANIFEST.in"]:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
        else:
            shutil.copy(ROOT / name, folder)


def ask_the_backend(folder, statements, **variables):
    """Call setuptools as pip does, and return the last line printed."""
    command = [sys.executable, "-c", f"from setuptools import build_meta; {statements}"]
    return subprocess.check_output(command, cwd=folder, env=os.environ | variables, text=True).splitlines()[
        -1
    ]


def test_the_source_archive_holds_everything_that_a_build_reads(tmp_path):
    copy_sources(tmp_path)
    sources = {path.relative_to(tmp_path) for path in tmp_path.rglob("*") if path.is_file()}
    ask_the_backend(tmp_path, "build_meta.build_sdist('dist')")
    with tarfile.open(next((tmp_path / "dist").iterdir())) as archive:
        packed = {Path(*Path(name).parts[1:]) for name in archive.getnames()}
    assert not sources - packed


@pytest.mark.parametrize("mode", ["", "pypi"])
def test_pip_is_told_to_fetch_nvcc_only_when_asked(tmp_path, mode):
    copy_sources(tmp_path)
    needs = ask_the_backend(tmp_path, "print(build_meta.get_requires_for_build_wheel())", HCAPSNET_CUDA=mode)
    assert ("nvidia-cuda-nvcc==" in needs) == (mode == "pypi")


def test_a_wheel_holds_no_module_of_an_earlier_build(tmp_path):
    copy_sources(tmp_path)
    without_cmake = "import subprocess, unittest.mock; subprocess.run = unittest.mock.Mock()"
    (tmp_path / "python/hcapsnet/removed.py").touch()
    ask_the_backend(tmp_path, f"{without_cmake}; build_meta.build_wheel('earlier')")
    (tmp_path / "python/hcapsnet/removed.py").unlink()
    name = ask_the_backend(tmp_path, f"{without_cmake}; print(build_meta.build_wheel('dist'))")
    with zipfile.ZipFile(tmp_path / "dist" / name) as wheel:
        assert "hcapsnet/__init__.py" in wheel.namelist() and "hcapsnet/removed.py" not in wheel.namelist()


def test_the_library_imports_nothing_but_torch(tmp_path):
    script = (
        "import sys, torch.utils.flop_counter; before = set(sys.modules); import hcapsnet_ext; "
        "added = {name.split('.')[0] for name in set(sys.modules) - before}; "
        "print(*added - sys.stdlib_module_names - {'torch'})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split() == [
        "hcapsnet_ext"
    ]
