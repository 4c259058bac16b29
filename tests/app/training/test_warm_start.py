import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from training_support import assert_same_run, weights, write_corners

import hcapsnet
from hcapsnet.data import DataOptions
from hcapsnet.data.record import is_among
from hcapsnet.errors import UsageError
from hcapsnet.runs.folder import RunFolder
from hcapsnet.training import TrainConfig, train
from hcapsnet.training.loop import Trainer


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    """The corners, and a class of dark pictures that sorts before them all."""
    data = write_corners(tmp_path_factory.mktemp("grown") / "data")
    (data / "bottom" / "dark").mkdir()
    for number, pixels in enumerate(np.random.default_rng(1).integers(0, 80, (10, 8, 8), np.uint8)):
        Image.fromarray(pixels).save(data / "bottom" / "dark" / f"{number}.png")
    return data


def request(data, earlier, out, **changes):
    options = {"settings": {"epochs": 6}, "device": "cpu", "quiet": True} | changes
    return TrainConfig(data, init_from=earlier, out=out, **options)


@pytest.mark.slow
def test_classes_keep_their_weights_and_a_new_one_is_learnt(grown, learnt_run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(Trainer, "fit", None)  # stops before the first step
        train(request(grown, learnt_run, tmp_path / "broken"))
    old, new = weights(learnt_run), weights(tmp_path / "broken")
    assert hcapsnet.load(tmp_path / "broken").hierarchy.classes[1][0] == "dark"
    assert new["branches.1.routing.weight"][:, 1:].equal(old["branches.1.routing.weight"])
    same = [name for name in old if name.startswith(("encoder.", "pixel_", "branches.0."))]
    assert all(new[name].equal(old[name]) for name in same)

    whole = train(request(grown, learnt_run, tmp_path / "whole"))
    assert RunFolder(whole).read_metrics()["leaves"]["accuracy"] == 1
    assert hcapsnet.load(whole).config.recipe.learning_rate == 0.02
    assert_same_run(train(request(grown, learnt_run, tmp_path / "broken", resume=True)), whole)


@pytest.mark.slow
def test_what_the_earlier_run_has_seen_is_never_scored(grown, learnt_run, tmp_path):
    options = DataOptions(split_seed=5, test_fraction=0.5)
    later = hcapsnet.load(
        train(request(grown, learnt_run, tmp_path, data_options=options, settings={"epochs": 1}))
    )
    test = later.test_split()[0]
    assert 5 <= len(test) == RunFolder(tmp_path).read_metrics()["images"] <= 5 + 8
    assert not is_among(test.digests, hcapsnet.load(learnt_run).image_record.train).any()


def test_the_head_of_efficient_answers_alike_with_one_more_class(corners, grown, tmp_path, monkeypatch):
    settings = {"encoder": "C8 P C16", "epochs": 1, "iterations": 1, "flip": True}
    first = train(TrainConfig(corners, settings=settings, device="cpu", out=tmp_path / "first", quiet=True))
    monkeypatch.setattr(Trainer, "fit", None)
    with pytest.raises(TypeError):
        train(request(grown, first, tmp_path / "second"))
    before, after = (hcapsnet.load(run, "cpu").capsules(corners)[1] for run in (first, tmp_path / "second"))
    torch.testing.assert_close(after[:, 1:], before)
    assert not hcapsnet.load(tmp_path / "second").config.recipe.flip  # it has to be asked for again


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"settings": {"width": 2}}, "do not fit"),
        ({"recipe": "paper"}, "keeps the recipe quick"),
        ({"settings": {"routing": "em"}}, "routing, which is dynamic"),
        ({"settings": {"backbone": "timm/test_vit"}}, "backbone, which is None"),
        ({"model": "b-cnn"}, "h-capsnet only"),
    ],
)
def test_another_network_is_refused(grown, learnt_run, tmp_path, changes, message):
    with pytest.raises(UsageError, match=message):
        train(request(grown, learnt_run, tmp_path / "run", **changes))
    assert not (tmp_path / "run").exists()


def test_the_earlier_run_is_never_overwritten(grown, learnt_run, tmp_path):
    run = shutil.copytree(learnt_run, tmp_path / "run")
    with pytest.raises(UsageError, match="choose another --out"):
        train(request(grown, run, run, overwrite=True))
    assert_same_run(run, learnt_run)
