"""stored/ holds what release 0.1 wrote at commit 1feabb8, and its answers. Never write them again."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from stored_runs import examples, write_photos
from training_support import history

import hcapsnet
from hcapsnet.training import TrainConfig, train

STORED = Path(__file__).with_name("stored")
ANSWERS = json.loads((STORED / "answers.json").read_text())
FINISHED = [name for name in ANSWERS if name != "efficient-unfinished"]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("stored") / "photos")


def assert_answers(classifier, name, photos):
    files, expected = examples(photos), ANSWERS[name]
    for kind in ("scores", "probabilities"):
        found = torch.cat(getattr(classifier, kind)(files), dim=1)
        torch.testing.assert_close(found, torch.tensor(expected[kind]), atol=1e-4, rtol=0)
    assert [prediction.classes for prediction in classifier.predict(files)] == expected["classes"]


@pytest.mark.parametrize("name", ANSWERS)
def test_a_stored_run_gives_the_answers_that_it_gave(name, photos):
    classifier = hcapsnet.load(STORED / name, "cpu")
    assert_answers(classifier, name, photos)
    metrics = classifier.evaluate(photos, moved=True)
    assert metrics["images"] == ANSWERS[name]["test_images"]
    assert metrics["accuracy"] == pytest.approx(ANSWERS[name]["accuracy"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ANSWERS)
def test_a_stored_run_resumes_as_it_did(name, photos, tmp_path):
    run, losses = shutil.copytree(STORED / name, tmp_path / "run"), ANSWERS[name]["resumed_losses"]
    settings = {"epochs": len(losses)} if name in FINISHED else {}
    train(TrainConfig(photos, out=run, resume=True, settings=settings, device="cpu", quiet=True))
    assert [record["loss"] for record in history(run)] == pytest.approx(losses, rel=2e-3)


@pytest.mark.parametrize("name", FINISHED)
def test_a_pickled_classifier_gives_the_answers_that_it_gave(name, photos):
    classifier = pickle.loads((STORED / f"{name}.pickle").read_bytes())
    assert_answers(classifier, name, photos)
    assert_answers(pickle.loads(pickle.dumps(classifier)), name, photos)


def test_a_pickled_model_scores_as_its_run_does():
    model = torch.load(STORED / "efficient-model.pickle", weights_only=False)
    images = torch.randn(2, *model.image_shape, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        model(images).scores, hcapsnet.load(STORED / "efficient", "cpu").model(images).scores
    )
