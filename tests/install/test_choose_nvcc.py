"""Which nvcc a build takes, among stand-ins that only answer as nvcc does."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import choose_nvcc
import pytest

REFUSAL = "host_config.h:143: error: #error -- unsupported GNU version! gcc later than 12 is not supported!"


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    for name in ("CUDACXX", "CUDA_HOME", "CUDA_PATH", "CUDAHOSTCXX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(choose_nvcc, "from_python_packages", list)


def fake_nvcc(home, version, accepts="*"):
    """It compiles if its arguments match the shell pattern `accepts`."""
    path = home / "bin" / "nvcc"
    path.parent.mkdir(parents=True)
    path.write_text(f"""#!/bin/sh
case "$*" in
  --version) echo "Cuda compilation tools, release {version}, V{version}.1" ;;
  --list-gpu-code) printf 'sm_%s\\n' 52 70 75 80 86 87 89 90 100 103 120 121 ;;
  {accepts}) ;;
  *) echo "In file included from probe.cu"; echo "{REFUSAL}" >&2; exit 1 ;;
esac
""")
    path.chmod(0o755)
    return str(path)


def choose(root, driver=None):
    return choose_nvcc.choose(choose_nvcc.named_by_the_user(), choose_nvcc.on_the_machine(root), driver)


@pytest.mark.parametrize("on_path", ["11.5", "12.0"])
def test_a_newer_toolkit_beats_the_one_on_the_path(tmp_path, on_path):
    fake_nvcc(tmp_path, on_path)
    fake_nvcc(tmp_path / "usr/local/cuda-12.9", "12.9")
    newest = fake_nvcc(tmp_path / "usr/local/cuda-12.10", "12.10")
    choice = choose(tmp_path)
    assert (choice["nvcc"], choice["host_compiler"]) == (newest, "")
    assert choice["architectures"] == "75;80;86;89;90;100;120"
    assert choice["known_architectures"] == "52;70;75;80;86;87;89;90;100;103;120;121"


@pytest.mark.parametrize(("driver", "expected"), [(None, "13.0"), (13, "13.0"), (12, "12.4"), (11, "13.0")])
def test_one_that_the_driver_runs_comes_first(tmp_path, driver, expected):
    found = {version: fake_nvcc(tmp_path / f"opt/cuda-{version}", version) for version in ("12.4", "13.0")}
    assert choose(tmp_path, driver)["nvcc"] == found[expected]


@pytest.mark.parametrize("variable", ["CUDA_HOME", "CUDA_PATH", "CUDACXX"])
@pytest.mark.parametrize(("version", "taken"), [("12.1", True), ("11.8", False)])
def test_the_users_choice_wins_if_it_works(tmp_path, monkeypatch, variable, version, taken):
    other, named = fake_nvcc(tmp_path, "13.0"), fake_nvcc(tmp_path / "my cuda", version)
    monkeypatch.setenv(variable, named if variable == "CUDACXX" else str(tmp_path / "my cuda"))
    assert choose(tmp_path)["nvcc"] == (named if taken else other)


def test_an_nvcc_that_refuses_the_host_compiler_is_passed_over(tmp_path):
    fake_nvcc(tmp_path, "13.0", accepts="nothing")
    older = fake_nvcc(tmp_path / "opt/cuda", "12.8")
    assert choose(tmp_path)["nvcc"] == older


def test_an_older_host_compiler_is_tried(tmp_path):
    fake_nvcc(tmp_path, "12.2", accepts="*g++-1[12]*")
    for version in (11, 12, 14):
        (tmp_path / f"bin/g++-{version}").touch()
    assert choose(tmp_path)["host_compiler"] == str(tmp_path / "bin/g++-12")


def test_each_fault_is_named(tmp_path):
    old, broken = fake_nvcc(tmp_path, "11.5"), fake_nvcc(tmp_path / "usr/local/cuda", "13.0")
    Path(broken).chmod(0o644)
    refusing = fake_nvcc(tmp_path / "opt/cuda", "12.2", accepts="nothing")
    assert choose(tmp_path) == {
        "nvcc": "",
        "faults": f"{old}: it is 11.5, and the kernels need 12.0 or later; {broken}: Permission denied; "
        f"{refusing} (12.2): unsupported GNU version! gcc later than 12 is not supported!",
    }


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Runs cuda.cmake as a script, on a given answer of choose_nvcc.py. It prints what it would build."""
    monkeypatch.undo()
    shutil.copy(Path(choose_nvcc.__file__).with_name("cuda.cmake"), tmp_path)
    skipped = (
        "enable_language add_library set_target_properties target_include_directories target_compile_options "
        "target_compile_definitions target_link_libraries"
    )
    stand_ins = "".join(f"macro({name})\nendmacro()\n" for name in skipped.split())
    stand_ins += 'function(describe_cuda version codes)\nmessage(STATUS "codes=${codes}.")\nendfunction()\n'
    (tmp_path / "build.cmake").write_text(
        f"cmake_minimum_required(VERSION 3.24)\n{stand_ins}include(cuda.cmake)"
    )
    cmake = shutil.which("cmake", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")

    def configure(choice, mode="auto", architectures=""):
        (tmp_path / "choose_nvcc.py").write_text(f"import json; print(json.dumps({choice!r}))")
        command = [cmake, f"-DHCAPSNET_CUDA={mode}", f"-DHCAPSNET_CUDA_ARCHITECTURES={architectures}"]
        command += [f"-DPython_EXECUTABLE={sys.executable}", "-P", "build.cmake"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return configure


@pytest.mark.parametrize("mode", ["auto", "1", "pypi"])
def test_without_a_working_nvcc_only_a_plain_build_goes_on(tmp_path, configure, mode):
    reason = '/my "cuda"/nvcc: it is 11.5; a\\\\b ${c} @d@ #e'
    finished = configure({"nvcc": "", "faults": reason}, mode)
    if mode == "auto":
        assert finished.returncode == 0
        assert f"(no nvcc worked: {reason})" in (tmp_path / "reason/why_no_cuda.h").read_text()
    else:
        assert finished.returncode == 1 and reason in " ".join(finished.stderr.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architectures", "codes"),
    [("", "sm_75,sm_80,compute_80"), ("87", "sm_87,compute_80"), ("120", "compute_80"), ("none", "")],
)
def test_a_gpu_that_is_newer_than_nvcc_gets_the_ptx_and_no_gpu_gets_nothing(configure, architectures, codes):
    choice = {"nvcc": "nvcc", "faults": "", "host_compiler": "", "libraries": "lib"}
    choice |= {"architectures": "75;80", "known_architectures": "75;80;87"}
    finished = configure(choice, architectures=architectures)
    assert finished.returncode == 0 and f"codes={codes}." in finished.stdout
