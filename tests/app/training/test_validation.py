"""What a run does with its validation images, and with rare classes."""

import copy
import math

import pytest
import torch
from training_support import assert_same_run, tiny_request, tiny_trainer, weights, write_corners

import hcapsnet
from hcapsnet.data import DataOptions, load_dataset
from hcapsnet.hierarchy.probabilities import fit_temperature
from hcapsnet.runs.evaluation import summarise
from hcapsnet.runs.folder import RunFolder
from hcapsnet.training import TrainConfig, train
from hcapsnet.training.config import choose_preset, with_defaults
from hcapsnet.training.loop import Trainer

VALIDATED = DataOptions(val_fraction=0.25)


@pytest.fixture
def spoilt_after_ten_epochs(monkeypatch):
    """Swaps the classes' capsules before each later epoch ends. Gives the weights at each epoch's end."""
    seen, finish = {}, Trainer._finish_epoch

    def spoil(trainer):
        epoch = len(trainer.progress.history) + 1
        if epoch > 10:
            for name, weight in trainer.model.state_dict().items():
                weight.copy_(seen[10][name].flip(1) if "routing" in name else seen[10][name])
        record = finish(trainer)
        seen[epoch] = copy.deepcopy(trainer.model.state_dict())
        return record

    monkeypatch.setattr(Trainer, "_finish_epoch", spoil)
    return seen


@pytest.mark.slow
@pytest.mark.parametrize(("keep_best", "epoch", "accuracy"), [(True, 10, 1), (False, 12, 0)])
def test_the_best_epoch_answers_also_after_resuming(
    spoilt_after_ten_epochs, corners, tmp_path, keep_best, epoch, accuracy
):
    settings = {"epochs": 11, "learning_rate": 0.02, "keep_best": keep_best, "level_weights": "fixed"}
    train(tiny_request(corners, tmp_path, settings, data_options=VALIDATED))
    train(TrainConfig(out=tmp_path, resume=True, settings={"epochs": 12}, device="cpu", quiet=True))
    classifier, metrics = hcapsnet.load(tmp_path, "cpu"), RunFolder(tmp_path).read_metrics()
    assert (metrics["kept_epoch"], metrics["leaves"]["accuracy"]) == (epoch, accuracy)
    torch.testing.assert_close(classifier.model.state_dict(), spoilt_after_ten_epochs[epoch], rtol=0, atol=0)
    torch.testing.assert_close(weights(tmp_path), spoilt_after_ten_epochs[12], rtol=0, atol=0)

    val = load_dataset(corners, VALIDATED).val
    scores = classifier.scores(val.images(range(len(val))))
    assert classifier.temperature == pytest.approx(fit_temperature(classifier.hierarchy, scores, val.labels))
    assert metrics["thresholds"] and classifier.evaluate()["thresholds"] == metrics["thresholds"]


@pytest.mark.slow
@pytest.mark.parametrize(("tolerance", "epoch"), [(0, 2), (1, 3), (2, 4)])
def test_a_later_epoch_is_kept_within_the_tolerance_of_the_best(
    corners, tmp_path, monkeypatch, tolerance, epoch
):
    error = math.sqrt(0.8 * 0.2 / len(load_dataset(corners, VALIDATED).val))
    # Each fall is less than one standard error, so only a bar that stays at the best stops the slide.
    merits = iter([0.5, 0.8, 0.8 - 0.9 * error, 0.8 - 1.5 * error, 0.8 - 2.1 * error])

    def scripted(hierarchy, scores, labels, *temperature):
        metrics = summarise(hierarchy, scores, labels, *temperature)
        if not temperature:  # validation, not the test
            metrics["decodings"]["path"]["hierarchical"]["exact_match"] = next(merits)
        return metrics

    monkeypatch.setattr("hcapsnet.training.loop.summarise", scripted)
    settings = {"epochs": 3, "keep_best": True, "keep_tolerance": tolerance}
    train(tiny_request(corners, tmp_path, settings, data_options=VALIDATED))
    train(TrainConfig(out=tmp_path, resume=True, settings={"epochs": 5}, device="cpu", quiet=True))
    assert RunFolder(tmp_path).read_metrics()["kept_epoch"] == epoch


@pytest.mark.slow
def test_efficient_learns_and_resumes_bit_for_bit(corners, tmp_path, monkeypatch):
    def request(name, **changes):
        settings = {"encoder": "C8 P C16", "epochs": 8, "crop": 0.8}
        return TrainConfig(
            corners, settings=settings, device="cpu", out=tmp_path / name, quiet=True, **changes
        )

    whole, validate = train(request("whole")), Trainer._validate
    assert hcapsnet.load(whole).config.recipe_name == "efficient"
    assert RunFolder(whole).read_metrics()["leaves"]["accuracy"] == 1

    def crash_in_epoch_five(trainer, val, epoch):
        if epoch == 5:
            raise InterruptedError
        return validate(trainer, val, epoch)

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(Trainer, "_validate", crash_in_epoch_five)
        train(request("broken"))
    assert_same_run(train(request("broken", resume=True)), whole)


@pytest.mark.parametrize(
    ("request_", "fraction"),
    [
        (TrainConfig("photos"), 0.1),
        (TrainConfig("photos", DataOptions(val_fraction=0)), 0),
        (TrainConfig("photos", recipe="quick"), None),
        (TrainConfig("fashion-mnist"), None),
    ],
)
def test_only_ones_own_images_get_a_validation_split_unasked(request_, fraction):
    assert with_defaults(request_, torch.device("cpu")).data_options.val_fraction == fraction


@pytest.mark.parametrize(("balance", "share"), [(False, 2 / 50), (True, 1 / 4)])
def test_balancing_draws_every_class_equally_often(tmp_path, balance, share):
    data = write_corners(tmp_path / "data", per_class=20)
    for file in sorted((data / "top" / "left").iterdir())[3:]:
        file.unlink()
    trainer = tiny_trainer(data, tmp_path / "run", {"balance": balance})
    drawn = torch.cat([trainer.batches.plan(epoch)[0].flatten() for epoch in range(100)])
    (rare,) = trainer.config.hierarchy.find(1, "top/left")
    assert (trainer.dataset.train.labels[drawn, 1] == rare).float().mean() == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize(
    ("data", "changes", "flips"),
    [
        ("letters", {}, False),
        ("letters", {"recipe": "fast"}, False),
        ("letters", {"settings": {"flip": "true"}}, True),
        ("mnist", {}, False),
        ("cifar10", {}, True),
        ("cifar10", {"recipe": "paper"}, False),
    ],
)
def test_images_are_mirrored_only_on_request_or_where_that_is_known_to_suit(data, changes, flips):
    request = with_defaults(TrainConfig(data, **changes), torch.device("cpu"))
    assert choose_preset(request, (1, 8, 8), 100).recipe.flip == flips
