"""When an install goes on without the kernels, and the reason that it keeps."""

import subprocess
from types import SimpleNamespace

import pytest
import toolchain


@pytest.fixture(autouse=True)
def bare_linux(tmp_path, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(toolchain, "sys", SimpleNamespace(platform="linux"))


@pytest.mark.parametrize(
    ("program", "named", "reason"),
    [
        ("gcc", "", "no C++ compiler"),
        ("clang++", "", ""),
        ("g++", "g++-99", "CXX=g++-99"),
        ("g++-12", "g++-12 -m64", ""),
        ("my compiler", "my compiler", ""),
    ],
)
def test_which_compilers_count(tmp_path, monkeypatch, program, named, reason):
    (tmp_path / program).touch(0o755)
    monkeypatch.setenv("CXX", named)
    assert reason in toolchain.missing_tool() and bool(toolchain.missing_tool()) == bool(reason)


def test_a_compiler_is_of_no_use_on_windows_or_without_pythons_headers(tmp_path, monkeypatch):
    (tmp_path / "g++").touch(0o755)
    no_headers = SimpleNamespace(get_path=lambda _: tmp_path, get_config_var=lambda _: None)
    monkeypatch.setattr(toolchain, "sysconfig", no_headers)
    assert "python3-dev" in toolchain.missing_tool()
    toolchain.sys.platform = "win32"
    assert "WSL" in toolchain.missing_tool()


@pytest.mark.parametrize("status", [0, 2])
def test_a_macs_compiler_counts_only_with_the_command_line_tools(monkeypatch, status):
    toolchain.sys.platform = "darwin"
    monkeypatch.setattr(toolchain.shutil, "which", lambda name: f"/usr/bin/{name}")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(returncode=status))
    assert ("xcode-select --install" in toolchain.missing_tool()) == bool(status)
