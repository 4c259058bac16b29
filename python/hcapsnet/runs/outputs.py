"""Write a file whole or not at all, and never over a file that somebody else made."""

import os
from pathlib import Path
from typing import NamedTuple

from hcapsnet.errors import UsageError


class OutputKind(NamedTuple):
    """A kind of file that a command writes."""

    name: str  # the default, whose suffix any other name must have too
    signature: bytes  # every release writes this into every such file

    def wrote(self, path: Path) -> bool:
        """Whether `path` is a file of this kind that this program wrote."""
        return path.is_file() and self.signature in path.read_bytes()

    def place(self, out: str | os.PathLike[str]) -> Path:
        """Where to write: `out`, or the default name in it if it is a folder. Missing folders are created."""
        path, suffix = Path(out).expanduser(), Path(self.name).suffix
        if path.is_dir() or not path.suffix:
            path /= self.name
        if path.suffix.lower() not in (suffix, suffix.replace(".html", ".htm")):
            raise UsageError(f"--out must be a folder or end in {suffix}, not {path}")
        if path.exists() and path.stat().st_size and not self.wrote(path):
            raise UsageError(
                f"{path} exists and was not written by hcapsnet; move it, or choose another --out"
            )
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot create {path.parent}: {error.strerror}") from error
        return path


REPORT = OutputKind("report.html", b'<p class="kicker">hcapsnet report</p>')
ONNX_MODEL = OutputKind("model.onnx", b'{"level_names": [')


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """Write under another name and then rename, so that a crash or a full disk leaves the old file."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
    finally:
        if partial.exists():
            partial.unlink()
