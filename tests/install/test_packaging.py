"""What a source archive and a wheel hold, and what importing the library pulls in."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

import hcapsnet
import hcapsnet_ext
from hcapsnet import cli

pytestmark = pytest.mark.slow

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


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs git's list of the project's files")
def test_the_source_archive_holds_the_whole_project(tmp_path):
    tracked = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    sources = {name for name in tracked if (ROOT / name).is_file() and not name.startswith(".git")}
    for name in sources:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    ask_the_backend(tmp_path, "build_meta.build_sdist('dist')")
    with tarfile.open(tmp_path / f"dist/hcapsnet-{hcapsnet_ext.__version__}.tar.gz") as archive:
        modes = {member.name.partition("/")[2]: member.mode for member in archive}
    assert not sources - set(modes)
    assert modes["run"] & 0o100


def test_both_packages_and_the_command_give_one_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"hcapsnet {hcapsnet_ext.__version__}\n"
    assert hcapsnet.__version__ == hcapsnet_ext.__version__
    assert f"\n## {hcapsnet.__version__}\n" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")


def test_without_a_compiler_the_wheel_runs_the_reference_and_says_why_once(tmp_path):
    copy_sources(tmp_path)
    statements = "print(build_meta.build_wheel('dist'))"
    name = ask_the_backend(tmp_path, statements, PATH=str(tmp_path), CXX="", HCAPSNET_CUDA="")
    site = tmp_path / "elsewhere/site"
    shutil.unpack_archive(tmp_path / "dist" / name, site, "zip")
    script = (
        "import torch, hcapsnet_ext; layer = hcapsnet_ext.RoutingCapsules(5, 4, 3, 2)\n"
        "layer(torch.ones(2, 5, 4)).sum().backward(); hcapsnet_ext.squash(torch.ones(3))\n"
        "print(layer.weight.grad.isfinite().all().item())"
    )
    # The copy under test is further along the path, and its binary must not be borrowed.
    done = subprocess.run(
        [sys.executable, "-Walways", "-c", script], cwd=site, capture_output=True, text=True
    )
    assert done.stdout == "True\n" and done.stderr.count("SlowPathWarning:") == 1
    assert "no C++ compiler" in done.stderr and "pip install" in done.stderr


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"CXX": "false", "HCAPSNET_CUDA": "0"}, "not able to compile"),
        ({"CXX": "absent++", "HCAPSNET_CUDA": "1"}, "asks for the kernels"),
    ],
)
def test_a_failing_compiler_or_a_request_for_cuda_stops_the_build(tmp_path, capfd, variables, message):
    copy_sources(tmp_path)
    with pytest.raises(subprocess.CalledProcessError):
        ask_the_backend(tmp_path, "build_meta.build_wheel('dist')", **variables)
    assert message in " ".join(capfd.readouterr().err.split())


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
