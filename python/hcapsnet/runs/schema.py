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


class Shares(TypedDict):
    precision: float | None
    recall: float | None
    f1: float | None


class LevelShares(Shares):
    accuracy: float | None


class HierarchicalShares(Shares):
    consistency: float | None
    exact_match: float | None


class Decoding(TypedDict):
    levels: dict[str, LevelShares]
    hierarchical: HierarchicalShares


class Decodings(TypedDict):
    argmax: Decoding
    path: Decoding


class Leaf(TypedDict):
    level: str
    name: str
    images: int
    recall: float
    predicted: int


class Leaves(TypedDict):
    images: int
    accuracy: float | None
    mean_recall: float | None
    severity: float | None
    classes: list[Leaf]


class Threshold(TypedDict):
    min_probability: float
    answered: ByLevel
    accuracy: ByLevel


class Metrics(TypedDict):
    leaves: Leaves
    thresholds: list[Threshold] | None
    kept_epoch: int
    images: int
    accuracy: ByLevel
    decodings: Decodings
    backend: str | None
    device: str
    processes: int
    precision: str
    torch: str
    parameters: int
    epochs: int
    steps: int
    train_seconds: float
    preparation_seconds: float
