import pickle
import shutil

import pytest
import torch
from training_support import TINY_FLAGS, tree

from hcapsnet import limits
from hcapsnet.cli import main
from hcapsnet.data import DataOptions, load_dataset, loading
from hcapsnet.errors import MAX_MESSAGE_LENGTH, UsageError
from hcapsnet.models import MODELS, model_class
from hcapsnet.runs.config import RunConfig
from hcapsnet.training.memory import check_weights

CPU = torch.device("cpu")
CAPSNET = "--model capsnet --recipe paper"


@pytest.fixture
def refusal(capsys):
    def refusal(*words):
        assert main(list(map(str, words))) == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return refusal


@pytest.mark.parametrize(
    ("flags", "cause", "advice"),
    [
        ("--image-size 8193", "at most 8,192", "--image-size"),
        ("--set width=1000", "weights and their optimiser", "width"),
        ("--set width=1e30", "more weights than any memory", "width"),
        ("--set width=1e308", "more weights than any memory", "width"),
        ("--recipe quick --set decoder_units=1000000000", "weights and their optimiser", "decoder_units"),
        ("--set iterations=100000000", "at most 1,000", "iterations"),
        (f"{CAPSNET} --set ensemble=1000000000", "at most 100,", "ensemble"),
        (f"{CAPSNET} --set stacked_layers=1000000000", "at most 100,", "stacked_layers"),
        (f"{CAPSNET} --set convolutions=1000000000", "at most 100,", "convolutions"),
        (f"{CAPSNET} --set capsule_types=1000000", "weights and their optimiser", "fewer"),
    ],
)
def test_too_much_is_refused_before_an_image_is_decoded(
    refusal, corners, tmp_path, monkeypatch, flags, cause, advice
):
    monkeypatch.setattr(limits, "free_memory", lambda: 10**9)
    monkeypatch.setattr(loading, "decode_images", None)
    line = refusal("train", corners, "--device", "cpu", "--out", tmp_path, *flags.split())
    assert cause in line and advice in line
    assert not list(tmp_path.iterdir())


def test_a_run_is_weighed_again_where_it_resumes(refusal, unbroken_run, tmp_path, monkeypatch):
    run = shutil.copytree(unbroken_run, tmp_path / "run")
    monkeypatch.setattr(limits, "free_memory", lambda: 20_000)
    assert "weights and their optimiser" in refusal(
        "train", "--resume", "--out", run, "--epochs", 3, "--device", "cpu"
    )
    assert (run / "metrics.json").exists()


def test_images_that_do_not_fit_are_refused_or_streamed(corners, monkeypatch):
    monkeypatch.setattr(limits, "free_memory", lambda: 35 * 64)
    with pytest.raises(UsageError, match=r"40 images of 1×8×8.*--memory-gb"):
        load_dataset(corners)
    assert not load_dataset(corners, DataOptions(memory_gb=0)).train.resident


@pytest.mark.parametrize(("name", "count"), [("levels", 2), ("classes", 6)])
def test_a_hierarchy_past_the_limits_is_refused(refusal, corners, tmp_path, monkeypatch, name, count):
    monkeypatch.setitem(limits.LIMITS, name, count - 1)
    line = refusal("train", corners, "--out", tmp_path)
    assert f"{name} must be at most {count - 1}, not {count}" in line and "--levels" in line


@pytest.mark.parametrize("name", MODELS)
def test_every_model_is_weighed(monkeypatch, name):
    model, shape = model_class(name), (3, 32, 32)
    arguments = name, model.presets["paper"](shape, 1000), tree(2, 4, 8), shape, CPU
    monkeypatch.setattr(limits, "free_memory", lambda: 4 * 10**9)
    check_weights(*arguments)
    monkeypatch.setattr(limits, "free_memory", lambda: 10**6)
    with pytest.raises(UsageError, match="weights and their optimiser"):
        check_weights(*arguments)


def test_an_allocation_that_fails_all_the_same_prints_one_line(
    refusal, corners, unbroken_run, tmp_path, monkeypatch
):
    monkeypatch.setattr(RunConfig, "build_model", lambda *_: torch.empty(2**55))
    assert "batch_size" in refusal("train", corners, *TINY_FLAGS, "--out", tmp_path)
    assert "out of memory" in refusal("evaluate", unbroken_run)


@pytest.mark.parametrize(
    "flags", [["--set", "x" * 10**5 + "=1"], ["--model", "x" * 10**5], ["--out", "x" * 10**5]]
)
def test_messages_have_a_bounded_length(refusal, corners, flags):
    assert len(refusal("train", corners, *flags)) <= len("hcapsnet: ") + MAX_MESSAGE_LENGTH


def test_a_shortened_message_keeps_its_cause_and_its_advice():
    message = str(pickle.loads(pickle.dumps(UsageError("cause " + "x" * 10**5 + " advice"))))
    assert len(message) <= MAX_MESSAGE_LENGTH
    assert message.startswith("cause") and message.endswith("advice")
