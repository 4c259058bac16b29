"""What ./run installs for each command. Its pip, apt-get and nvidia-smi are stand-ins."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = (Path(__file__).parents[2] / "run").read_text()
DATASET = "apt-get install -y -qq dataset-fashion-mnist"
VARIABLES = "$HCAPSNET_CUDA $HCAPSNET_CUDA_ARCHITECTURES"


@pytest.fixture
def run(tmp_path):
    """Runs ./run as root in an empty checkout, and returns what was installed."""
    for folder in ("cmake", "csrc", "hcapsnet_ext", "python", "bin", ".venv/bin"):
        (tmp_path / folder).mkdir(parents=True)
    for name in ("CMakeLists.txt", "pyproject.toml", "setup.py"):
        (tmp_path / name).touch()
    log = tmp_path / "log"
    scripts = {
        "bin/id": "echo 0",
        "bin/apt-get": f'[ "$1" = update ] || echo "apt-get $*" >>{log}',
        ".venv/bin/pip": f'if [ -d "$2" ]; then echo build {VARIABLES}; else echo "$2"; fi >>{log}',
        "bin/nvidia-smi": '[ -n "$GPUS" ] || { echo "No devices were found"; exit 6; }; printf "%s\\n" $GPUS',
        ".venv/bin/python": '[ -z "$NO_COMPILER" ]',
        **{f".venv/bin/{name}": "" for name in ("hcapsnet", "pytest", "ruff", "sphinx-build")},
    }
    for name, text in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "run").write_text(SCRIPT.replace("/usr/share/datasets", str(tmp_path)))

    def run(command, **variables):
        log.write_text("")
        environment = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", **variables}
        subprocess.run(["bash", tmp_path / "run", *command.split()], env=environment, check=True)
        return log.read_text().splitlines()

    return run


@pytest.mark.parametrize(
    ("command", "dataset", "extras"),
    [
        ("hcapsnet train fashion-mnist --recipe quick", True, "backbones"),
        ("hcapsnet train fashion-mnist --data-dir mine", False, "backbones"),
        ("hcapsnet train photos --tensorboard", False, "backbones tensorboard"),
        ("hcapsnet doctor", False, "backbones"),
        ("hcapsnet export runs/fashion-mnist", False, "backbones onnx"),
        ("hcapsnet reproduce accuracy", True, "backbones"),
        ("hcapsnet reproduce accuracy --datasets cifar10", False, "backbones"),
        ("pytest", True, "test"),
        ("python benchmarks/gpu_check.py", True, "test"),
        ("sphinx-build -c docs . build/site", False, "docs"),
        ("ruff check examples/capsnet.py", False, "test lint"),
    ],
)
def test_a_command_gets_only_what_it_needs(run, command, dataset, extras):
    expected = [DATASET] * dataset + ["build auto none"] + [f"hcapsnet[{extra}]" for extra in extras.split()]
    assert run(command) == expected


def test_more_tools_need_no_second_build(run):
    run("hcapsnet doctor")
    assert run("hcapsnet doctor") == []
    assert run("hcapsnet export run") == ["hcapsnet[onnx]"]


def test_a_builds_variables_hold_until_they_are_set_again(run, tmp_path):
    run("hcapsnet doctor")
    assert run("hcapsnet doctor", HCAPSNET_CUDA="pypi")[0] == "build pypi"
    assert run("hcapsnet doctor") == []
    os.utime(tmp_path / ".venv/installed", (0, 0))  # as if the sources had been edited
    assert run("hcapsnet doctor")[0] == "build pypi"


@pytest.mark.parametrize(
    ("variables", "build", "announced"),
    [
        ({}, "auto none", "no supported NVIDIA GPU"),
        ({"GPUS": "6.1"}, "auto none", "no supported NVIDIA GPU"),
        ({"GPUS": "12.0 7.5 6.1 12.0"}, "auto 75;120", "architectures: 75;120"),
        ({"GPUS": "8.6", "HCAPSNET_CUDA": "pypi"}, "pypi 86", "architectures: 86"),
        ({"GPUS": "8.6", "HCAPSNET_CUDA_ARCHITECTURES": "90"}, "auto 90", "architectures: 90"),
        ({"HCAPSNET_CUDA": "1"}, "1", "architectures: all"),
        ({"HCAPSNET_CUDA": "0"}, "0", "CPU kernels, which"),
        ({"NO_COMPILER": "1"}, "auto", "without its kernels"),
    ],
)
def test_it_builds_for_the_gpus_that_are_present_and_says_so(run, capfd, variables, build, announced):
    assert run("hcapsnet doctor", **variables)[0] == f"build {build}"
    assert announced in capfd.readouterr().err


def test_a_new_gpu_is_added_and_an_absent_one_is_kept(run):
    run("hcapsnet doctor")
    assert run("hcapsnet doctor", GPUS="9.0")[0] == "build auto 90"
    assert run("hcapsnet doctor") == []
    assert run("hcapsnet doctor", GPUS="8.0")[0] == "build auto 80;90"
    assert run("hcapsnet doctor", GPUS="9.0") == []


def test_it_builds_again_once_there_is_a_compiler(run, tmp_path):
    run("hcapsnet doctor", NO_COMPILER="1")
    package = tmp_path / ".venv/lib/python3.11/site-packages/hcapsnet_ext"
    package.mkdir(parents=True)
    (package / "why_not_built.txt").touch()
    assert run("hcapsnet doctor", NO_COMPILER="1") == []
    assert run("hcapsnet doctor")[0] == "build auto none"
