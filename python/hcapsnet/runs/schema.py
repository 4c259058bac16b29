"""The keys that a run's files must hold to be used. docs/runs.md explains them; others are passed over."""

from typing import Any, TypedDict

ByLevel = dict[str, float | None]


class EpochRecord(TypedDict):
    epoch: int
    loss: float
    learning_rate: float
    seconds: float
    level_weights: ByLevel
    train_accuracy: ByLevel
    val_accuracy: ByLevel | None


class StoredProgress(TypedDict):
    step: int
    epoch_seconds: float
    history: list[EpochRecord]


class Kept(TypedDict, total=False):
    epoch: int
    merit: float
    temperature: float | None
    model: dict[str, Any]


class CheckpointToPredict(TypedDict):
    kept: Kept
    model: dict[str, Any]


class CheckpointToReport(CheckpointToPredict):
    progress: StoredProgress


class CheckpointToResume(CheckpointToReport):
    optimizer: dict[str, Any]
    totals: Any


class Circumstances(TypedDict):
    """Of metrics.json. Its figures are checked by laying them out as a table."""

    backend: str | None
    device: str
    processes: int
    precision: str
    torch: str
    parameters: int
    epochs: int
    kept_epoch: int
    steps: int
    train_seconds: float
    preparation_seconds: float
