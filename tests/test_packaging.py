"""What a source archive holds, and what importing the library pulls in."""

import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
NEEDED_TO_BUILD = [
    "csrc",
    "hcapsnet_ext",
    "python",
    "CMakeLists.txt",
    "setup.py",
    "pyproject.toml",
    "README.md",
]


def test_the_source_archive_holds_everything_that_a_build_reads(tmp_path):
    for name in [*NEEDED_TO_BUILD, "MANIFEST.in"]:
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__", "*.so")
            )
        else:
            shutil.copy(ROOT / name, tmp_path)
    sources = {path.relative_to(tmp_path) for path in tmp_path.rglob("*") if path.is_file()}
    script = "from setuptools import build_meta; build_meta.build_sdist('dist')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
    with tarfile.open(next((tmp_path / "dist").iterdir())) as archive:
        packed = {Path(*Path(name).parts[1:]) for name in archive.getnames()}
    assert not sources - packed


def test_the_library_imports_nothing_but_torch(tmp_path):
    script = (
        "import sys, torch; before = set(sys.modules); import hcapsnet_ext; "
        "added = {name.split('.')[0] for name in set(sys.modules) - before}; "
        "print(*added - sys.stdlib_module_names - {'torch'})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split() == [
        "hcapsnet_ext"
    ]
