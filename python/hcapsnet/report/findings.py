"""Everything that the page shows about one run."""

from dataclasses import dataclass, field
from typing import Any

import torch

from hcapsnet.decoding import decode_path
from hcapsnet.errors import UsageError
from hcapsnet.report.capsules import CapsuleViews, Tile
from hcapsnet.report.curves import History
from hcapsnet.report.mistakes import Confusion, Mistake, confident_mistakes, confusions
from hcapsnet.runs.classifier import load
from hcapsnet.runs.config import RunConfig
from hcapsnet.runs.evaluation import score_split, summarise
from hcapsnet.runs.folder import METRICS, RunFolder


@dataclass
class Findings:
    """What is left at its default could not be found out."""

    label: str
    config: RunConfig
    parameters: int
    history: History
    metrics: dict[str, Any] | None  # as in metrics.json
    warnings: list[str] = field(default_factory=list)
    confusions: list[Confusion] = field(default_factory=list)
    mistakes: list[Mistake] = field(default_factory=list)
    reconstructions: list[list[Tile]] = field(default_factory=list)
    sweeps: dict[tuple[str, str], list[str]] = field(default_factory=dict)
    couplings: list[list[Tile]] = field(default_factory=list)
    test_images: frozenset[int] = frozenset()  # the digests of their files
    has_capsules: bool = False


def examine(label: str, folder: RunFolder, device: torch.device | None = None) -> Findings:
    """Run the model on the run's test images, if they can still be read."""
    classifier = load(folder.path, device)
    findings = Findings(
        label,
        classifier.config,
        classifier.model.parameter_count(),
        folder.read_history(),
        folder.read_metrics() if folder.has(METRICS) else None,
    )
    if findings.metrics is None:
        findings.warnings.append("This run has not finished. Its figures are those of its last checkpoint.")
    try:
        if (data := classifier.config.data).is_gone():
            raise UsageError(f"they are no longer at {data.source}")
        split, skipped = classifier.test_split(skip_bad=True)
    except UsageError as error:
        findings.warnings.append(f"The test images cannot be read: {error}")
        return findings

    hierarchy = classifier.hierarchy
    scores = score_split(classifier.model, split)
    found = summarise(hierarchy, scores, split.labels, classifier.temperature) | {"skipped": skipped}
    if findings.metrics is None or findings.metrics["images"] == len(split):
        findings.metrics = (findings.metrics or {}) | found
    else:
        findings.warnings.append(
            f"The data has changed. The metrics are of the {findings.metrics['images']:,} test images that "
            f"it had after training; the matrices and pictures are of the {len(split):,} that it has now."
        )
    predicted = decode_path(hierarchy, scores)
    findings.test_images = frozenset(split.digests[:, 0].tolist())
    findings.confusions = confusions(hierarchy, split.labels, predicted)
    findings.mistakes = confident_mistakes(hierarchy, split, scores, predicted)

    views = CapsuleViews(classifier.model, split, predicted)
    if views.capsules:
        findings.has_capsules = True
        findings.reconstructions = views.reconstructions()
        findings.sweeps = views.sweeps() if findings.reconstructions else {}
        findings.couplings = views.couplings()
    return findings
