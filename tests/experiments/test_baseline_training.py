"""The baselines under the one trainer, on a user's ragged DAG with partly labelled images."""

import pytest
import torch

import hcapsnet
from hcapsnet.data import DataOptions
from hcapsnet.report import write_report
from hcapsnet.runs.folder import RunFolder
from hcapsnet.training import TrainConfig, train
from hcapsnet.training.loop import Trainer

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
    poll = Trainer._poll

    def stop_in_the_second_epoch(trainer, stop, save):
        if (len(trainer.progress.history), trainer.progress.step) == (1, 2):
            stop.signal_number = 2
        poll(trainer, stop, save)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_poll", stop_in_the_second_epoch)
        train(configured(stripes, variant, tmp_path / "broken", **changes))
    resumed = train(configured(stripes, variant, tmp_path / "broken", **changes))
    weights = [RunFolder(run).read_checkpoint()[1]["model"] for run in (resumed, unbroken)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
