"""The baselines under the one trainer, on a user's ragged DAG with partly labelled images."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hcapsnet
from hcapsnet.data import DataOptions
from hcapsnet.decoding import decode_path
from hcapsnet.report import write_report
from hcapsnet.runs.export import export_onnx
from hcapsnet.runs.folder import RunFolder
from hcapsnet.training import TrainConfig, train
from hcapsnet.training.saving import Saver
from hcapsnet.training.step import Objective

pytestmark = pytest.mark.slow

SMALL = {"width": 1 / 16, "batch_size": 20, "epochs": 18, "shift": 0}
CNN = {"dropout": 0.1, "learning_rate": 0.03}
VARIANTS = {
    "capsnet": ("capsnet", {"learning_rate": 0.01, "ensemble": 2, "none_of_the_above": True}),
    "stacked": ("capsnet", {"learning_rate": 0.01, "stacked_layers": 1, "stacked_capsules": 8}),
    "b-cnn": ("b-cnn", CNN),
    "condition-cnn": ("condition-cnn", CNN | {"learning_rate": 0.01}),
    "hd-cnn": ("hd-cnn", CNN | {"learning_rate": 0.05, "consistency_weight": 1}),
}


def configured(stripes, variant, out, **changes):
    model, settings = VARIANTS[variant]
    options = DataOptions(hierarchy=stripes / "hierarchy.csv", repeated_names="shared")
    settings = SMALL | settings | changes
    manifest = stripes / "manifest.csv"
    return TrainConfig(
        manifest, options, model, None, settings, device="cpu", out=out, resume=True, quiet=True
    )


@pytest.fixture(scope="module", params=VARIANTS)
def learnt(request, stripes, tmp_path_factory):
    return train(configured(stripes, request.param, tmp_path_factory.mktemp(request.param)))


def test_it_learns_and_loads(learnt):
    metrics = RunFolder(learnt).read_metrics()
    assert metrics["decodings"]["path"]["hierarchical"]["exact_match"] >= 0.8
    assert hcapsnet.load(learnt, "cpu").evaluate()["decodings"] == metrics["decodings"]


def test_the_report_shows_capsules_only_where_there_are_some(learnt):
    page = write_report([learnt], learnt / "report.html").read_text()
    classifier = hcapsnet.load(learnt, "cpu")
    is_capsnet = classifier.config.model == "capsnet"
    assert (page.count("data:image/png") > 40) == is_capsnet
    if is_capsnet:
        images = torch.randn(2, *classifier.config.image_shape)
        (maps,) = classifier.model.coupling_maps(images)
        torch.testing.assert_close(maps.sum(1), torch.ones_like(maps[:, 0]))


@pytest.mark.parametrize("variant", VARIANTS)
def test_resuming_under_h_capsnets_augmentation_changes_nothing(stripes, tmp_path, monkeypatch, variant):
    changes = {"epochs": 3, "mixup": 0.2, "shift": 0.1}
    unbroken = train(configured(stripes, variant, tmp_path / "unbroken", **changes))
    poll = Saver._poll

    def stop_in_the_second_epoch(saver, stop, save):
        if (len(saver.trainer.progress.history), saver.trainer.progress.step) == (1, 2):
            stop.signal_number = 2
        poll(saver, stop, save)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Saver, "_poll", stop_in_the_second_epoch)
        train(configured(stripes, variant, tmp_path / "broken", **changes))
    resumed = train(configured(stripes, variant, tmp_path / "broken", **changes))
    weights = [RunFolder(run).read_checkpoint()[1]["model"] for run in (resumed, unbroken)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_stage_runs_in_bfloat16_and_reads_nothing_back(stripes, tmp_path, monkeypatch, variant, device):
    """A CUDA graph would freeze whatever a step reads on the host."""
    operators, step = set(), Objective.forward

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.add(operator.overloadpacket.__name__)
            return operator(*args, **(kwargs or {}))

    def recorded(*arguments):
        with Recorder():
            return step(*arguments)

    monkeypatch.setattr(Objective, "forward", recorded)
    changes = {"epochs": 3, "steps_per_epoch": 1, "precision": "bfloat16", "mixup": 0.2}
    train(replace(configured(stripes, variant, tmp_path, **changes), device=device))
    assert "convolution" in operators
    assert not operators & {"_local_scalar_dense", "nonzero", "masked_select", "lift_fresh", "equal"}


@pytest.mark.parametrize("learnt", ["stacked", "hd-cnn"], indirect=True)
def test_onnx_export_gives_the_same_scores(learnt):
    runtime = pytest.importorskip("onnxruntime")
    classifier = hcapsnet.load(learnt, "cpu")
    export_onnx(classifier, learnt / "model.onnx")
    pixels = classifier.test_split()[0].images(range(5))
    *found, path = runtime.InferenceSession(learnt / "model.onnx").run(None, {"pixels": pixels.numpy()})
    expected = classifier.scores(pixels)
    torch.testing.assert_close(list(map(torch.from_numpy, found)), expected, atol=1e-4, rtol=1e-4)
    assert path.tolist() == decode_path(classifier.model.hierarchy, expected).tolist()
