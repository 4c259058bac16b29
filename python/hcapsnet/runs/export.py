"""Export a trained model to ONNX."""

import importlib.util
import json
from pathlib import Path

import torch
from torch import Tensor, nn

from hcapsnet.decoding import decode_path
from hcapsnet.errors import UsageError
from hcapsnet.hierarchy.probabilities import class_probabilities
from hcapsnet.runs.classifier import Classifier
from hcapsnet.runs.outputs import write_atomically


class _PixelsToAnswers(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.model, self.temperature = classifier.model, classifier.temperature

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        hierarchy, scores = self.model.hierarchy, self.model(self.model.standardise(pixels)).scores
        probabilities = class_probabilities(hierarchy, scores, self.temperature) if self.temperature else []
        return *scores, decode_path(hierarchy, scores), *probabilities


def export_onnx(classifier: Classifier, path: Path) -> None:
    """Write a model from uint8 `pixels` [batch, C, H, W] to the outputs that docs/predicting.md lists."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise UsageError("export needs two more packages: pip install onnx onnxscript")
    hierarchy, device = classifier.hierarchy, classifier.model.level_weights.device
    levels = range(len(hierarchy.sizes))
    calibrated = [f"probabilities_{level}" for level in levels if classifier.temperature]
    program = torch.onnx.export(
        _PixelsToAnswers(classifier).eval(),
        (torch.zeros(2, *classifier.config.image_shape, dtype=torch.uint8, device=device),),
        input_names=["pixels"],
        output_names=[*(f"scores_{level}" for level in levels), "path", *calibrated],
        dynamic_shapes=({0: "batch"},),
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    labels = {"level_names": hierarchy.level_names, "classes": hierarchy.classes, "paths": hierarchy.paths}
    program.model.metadata_props["hierarchy"] = json.dumps(labels)
    program.model.metadata_props["pixel_range"] = json.dumps(classifier.config.data.options.pixel_range)
    program.model.metadata_props["stretch"] = json.dumps(classifier.config.data.options.stretch)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which name this machine's folders
    write_atomically(path, program.model_proto.SerializeToString())
