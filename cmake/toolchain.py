"""Whether this machine has the tools to compile the kernels. As a script, it exits with 1 if it has not."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

USUAL_COMPILERS = ("c++", "g++", "clang++")
REINSTALL = "then run `pip install .` in the project's folder"


def is_installed(compiler: str) -> bool:
    path = shutil.which(compiler)
    if path and sys.platform == "darwin" and path.startswith("/usr/bin/"):
        # Every Mac has these files, but they compile only once the command line tools are installed.
        return subprocess.run(["/usr/bin/xcode-select", "--print-path"], capture_output=True).returncode == 0
    return path is not None


def has_python_headers() -> bool:
    folders = sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY")
    return any(Path(folder, "Python.h").is_file() for folder in folders if folder)


def missing_tool() -> str:
    """What is missing and how to mend it, worded for the warning at first use. Empty if nothing is.

    It compiles nothing, so a compiler that is present but fails still stops the build.
    """
    if sys.platform == "win32":
        return "the kernels do not build on Windows; to get them, install hcapsnet under WSL"
    if named := os.environ.get("CXX", "").strip():
        # The variable holds a path, which may have spaces, or a command with its arguments.
        if not (is_installed(named) or is_installed(named.split()[0])):
            return (
                f"the compiler CXX={named} was not found at install time; correct or unset CXX, {REINSTALL}"
            )
    elif not any(map(is_installed, USUAL_COMPILERS)):
        how = (
            "`xcode-select --install`"
            if sys.platform == "darwin"
            else "`apt install g++` on Debian or Ubuntu"
        )
        return f"no C++ compiler was found at install time; install one ({how}), {REINSTALL}"
    if not has_python_headers():
        how = "`apt install python3-dev` on Debian or Ubuntu"
        return f"Python's C headers were not found at install time; install them ({how}), {REINSTALL}"
    return ""


if __name__ == "__main__":
    sys.exit(1 if missing_tool() else 0)
