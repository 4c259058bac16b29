"""The files of a run. Each is replaced whole or not at all. docs/runs.md describes their format."""

import io
import json
import os
import shlex
import shutil
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any

import msgspec
import torch
from filelock import FileLock, Timeout
from torch.utils.serialization import config as serialization

from hcapsnet.data.record import ImageRecord
from hcapsnet.errors import UsageError, notice
from hcapsnet.runs import upgrade
from hcapsnet.runs.config import RunConfig
from hcapsnet.runs.outputs import ONNX_MODEL, REPORT, write_atomically
from hcapsnet.runs.summary import metrics_table

FORMAT_VERSION = 1

CONFIG = "config.json"
CHECKPOINT = "checkpoint.pt"
HISTORY = "history.jsonl"
METRICS = "metrics.json"
TENSORBOARD = "tensorboard"
_FILES = (METRICS, CHECKPOINT, HISTORY, CONFIG)
# What the commands read from metrics.json beside its figures.
_CIRCUMSTANCES = itemgetter(
    *("backend", "device", "processes", "precision", "torch", "parameters"),
    *("epochs", "kept_epoch", "steps", "train_seconds", "preparation_seconds"),
)


class RunFolder:
    """The folder at `path`, which may also name the checkpoint in it. It need not exist yet."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        if self.path.name == CHECKPOINT and self.path.is_file():
            self.path = self.path.parent

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def holds_a_run(self) -> bool:
        return any(map(self.has, _FILES))

    def resume_command(self) -> str:
        return f"hcapsnet train --resume --out {shlex.quote(str(self.path))}"

    def check_writable(self) -> None:
        """Find an unusable place without creating anything."""
        nearest = next(place for place in (self.path, *self.path.parents) if os.path.exists(place))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            why = "is not writable" if nearest.is_dir() else "is a file"
            raise UsageError(f"cannot use {self.path} as a run folder: {nearest} {why}")

    def check_replaceable(self) -> None:
        """Other programs write a config.json or a checkpoint.pt too, and `clear` must not remove those."""
        for read in (lambda: self._read_json(CONFIG), self.read_config):
            with suppress(UsageError):
                read()
                return
        raise UsageError(
            f"{self.path} holds {', '.join(filter(self.has, _FILES))}, but no run that this program "
            "can read; choose another --out"
        )

    def locked(self) -> AbstractContextManager[Any]:
        """Create the folder and keep other trainers out, until the context ends or the process dies."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            return FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout as error:
            raise UsageError(f"another process is training in {self.path}") from error
        except OSError as error:
            raise UsageError(f"cannot use {self.path} as a run folder: {error.strerror}") from error

    def clear(self) -> None:
        """Remove the run's own files, and nothing else."""
        if self.holds_a_run():
            self.remove_derived_files()
            for name in _FILES:
                (self.path / name).unlink(missing_ok=True)
            shutil.rmtree(self.path / TENSORBOARD, ignore_errors=True)

    def remove_derived_files(self) -> None:
        """Remove the report and the exported model, which would pass for those of the new weights."""
        for kind in (REPORT, ONNX_MODEL):
            if kind.wrote(path := self.path / kind.name):
                path.unlink()
                notice(f"Removed {path}, since it was made from the earlier weights.")

    def read_config(self) -> RunConfig:
        if self.has(CHECKPOINT):
            return self.read_checkpoint(verify=False)[0]
        stored = self._read_json(CONFIG)
        with self._reporting_damage(CONFIG):
            return RunConfig.from_dict(upgrade.config(stored))

    def write_config(self, config: RunConfig) -> None:
        self._write_json(CONFIG, config.to_dict())

    def read_checkpoint(self, *, verify: bool = True) -> tuple[RunConfig, dict[str, Any]]:
        """The run's configuration, and the dictionary that `write_checkpoint` was given.

        `verify` reads the whole file to compare its checksums, which `torch.load` leaves undone.
        """
        path = self._existing(CHECKPOINT)
        try:
            with zipfile.ZipFile(path) as archive:
                if verify and (damaged := archive.testzip()):
                    raise zipfile.BadZipFile(damaged)
            stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except PermissionError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from error
        except Exception as error:  # damaged archives and pickles raise many types
            raise self.damaged(CHECKPOINT, "it cannot be read as a checkpoint of this program") from error
        self._check_format(stored, CHECKPOINT)
        with self._reporting_damage(CHECKPOINT):
            config = RunConfig.from_dict(upgrade.config(stored["config"]))
            config = replace(config, data=replace(config.data, images=upgrade.known_images(stored)))
        return config, upgrade.checkpoint(stored)

    def write_checkpoint(self, config: RunConfig, state: Mapping[str, Any]) -> None:
        # Serialised in memory first, since torch.save hides a full disk behind an obscure RuntimeError.
        content = io.BytesIO()
        if isinstance(record := config.data.images, ImageRecord):
            state = {**state, "images": {name: torch.from_numpy(part) for name, part in vars(record).items()}}
        with serialization.patch("save.compute_crc32", True):  # type: ignore[attr-defined]
            torch.save({"format": FORMAT_VERSION, "config": config.to_dict(), **state}, content)
        write_atomically(self.path / CHECKPOINT, content.getbuffer())

    def read_history(self) -> list[dict[str, Any]]:
        """One record for each epoch that the checkpoint has finished."""
        _, stored = self.read_checkpoint(verify=False)
        with self._reporting_damage(CHECKPOINT):
            return stored["progress"]["history"]

    def write_history(self, history: Sequence[Mapping[str, Any]]) -> None:
        lines = "".join(json.dumps(record) + "\n" for record in history)
        write_atomically(self.path / HISTORY, lines.encode())

    def read_metrics(self) -> dict[str, Any]:
        metrics = self._read_json(METRICS)
        with self._reporting_damage(METRICS):
            metrics = upgrade.metrics(metrics)
            _CIRCUMSTANCES(metrics)
            metrics_table(metrics)
            if any(
                found["levels"].keys() != metrics["accuracy"].keys()
                for found in metrics["decodings"].values()
            ):
                raise ValueError("its tables name different levels")
        return metrics

    def write_metrics(self, metrics: Mapping[str, Any]) -> None:
        self._write_json(METRICS, metrics)

    def damaged(self, name: str, cause: object) -> UsageError:
        way_out = "if a newer release wrote it, upgrade hcapsnet; otherwise restore a copy, or train again"
        if name == METRICS:
            way_out = f"delete it, and have it written again with: {self.resume_command()}"
        return UsageError(f"{self.path / name} is damaged ({' '.join(str(cause).split())}); {way_out}")

    @contextmanager
    def _reporting_damage(self, name: str) -> Iterator[None]:
        try:
            yield
        except KeyError as error:
            raise self.damaged(name, f"it lacks the key `{error.args[0]}`") from error
        except (AttributeError, IndexError, TypeError, ValueError, msgspec.ValidationError) as error:
            raise self.damaged(name, error) from error

    def _existing(self, name: str) -> Path:
        if self.has(name):
            return self.path / name
        if self.holds_a_run():
            raise UsageError(f"{self.path} has no {name} yet; continue with: {self.resume_command()}")
        raise UsageError(f"{self.path} is not a run folder: it has no {name}")

    def _read_json(self, name: str) -> dict[str, Any]:
        path = self._existing(name)
        with self._reporting_damage(name):
            stored = json.loads(path.read_bytes())
        self._check_format(stored, name)
        return stored

    def _write_json(self, name: str, content: Mapping[str, Any]) -> None:
        text = json.dumps({"format": FORMAT_VERSION, **content}, indent=1) + "\n"
        write_atomically(self.path / name, text.encode())

    def _check_format(self, stored: Any, name: str) -> None:
        version = stored.get("format") if isinstance(stored, dict) else None
        if not isinstance(version, int):
            raise self.damaged(name, "it has no format number, or was not written by this program")
        if version > FORMAT_VERSION:
            raise UsageError(
                f"{self.path / name} has format {version}, and this release reads up to {FORMAT_VERSION}; "
                "upgrade hcapsnet"
            )
