import onnxruntime
import pytest
import torch
from training_support import tiny_request

import hcapsnet
from hcapsnet.data import DataOptions
from hcapsnet.runs.export import export_onnx
from hcapsnet.training import train


@pytest.mark.slow
def test_the_exported_model_gives_predicts_probabilities_in_a_ragged_dag(stripes, tmp_path):
    options = DataOptions(hierarchy=stripes / "hierarchy.csv", repeated_names="shared", val_fraction=0.2)
    run = train(tiny_request(stripes / "manifest.csv", tmp_path / "run", data_options=options))
    classifier = hcapsnet.load(run, "cpu")
    export_onnx(classifier, tmp_path / "model.onnx")
    session, generator = (
        onnxruntime.InferenceSession(tmp_path / "model.onnx"),
        torch.Generator().manual_seed(0),
    )
    for batch in (1, 5):
        pixels = torch.randint(
            256, (batch, *classifier.config.image_shape), dtype=torch.uint8, generator=generator
        )
        found = session.run([f"probabilities_{level}" for level in range(3)], {"pixels": pixels.numpy()})
        torch.testing.assert_close(list(map(torch.from_numpy, found)), classifier.probabilities(pixels))
    assert [output.name for output in session.get_outputs()][3] == "path"
