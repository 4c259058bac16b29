"""Runs lose nothing."""

import errno
import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from training_support import TINY_FLAGS, assert_same_run, history, tiny_request, weights, write_corners

import hcapsnet
from hcapsnet.cli import main
from hcapsnet.data import DataOptions
from hcapsnet.errors import UsageError
from hcapsnet.models.hcapsnet import HCapsNet
from hcapsnet.runs.folder import RunFolder
from hcapsnet.training import TrainConfig, saving, train
from hcapsnet.training.stopping import Interrupted

pytestmark = pytest.mark.slow

WORKER = str(Path(__file__).parents[2] / "support" / "signalled_training.py")


def at_step(patch, number, action):
    steps = iter(range(1, 1000))
    patch.setattr(HCapsNet, "after_step", lambda model: next(steps) == number and action(model))


def resume(run, **changes):
    return train(TrainConfig(out=run, resume=True, device="cpu", quiet=True, **changes))


def snapshot(run):
    return {path.name: path.read_bytes() for path in run.iterdir()}


@pytest.mark.parametrize(("number", "step"), [(signal.SIGINT, 2), (signal.SIGTERM, 4), (signal.SIGINT, 8)])
def test_resuming_after_a_signal_equals_an_unbroken_run(
    corners, unbroken_run, tmp_path, capsys, number, step
):
    handler = signal.getsignal(number)
    with pytest.MonkeyPatch.context() as patch:
        at_step(patch, step, lambda model: signal.raise_signal(number))
        assert main(["train", str(corners), *TINY_FLAGS, "--out", str(tmp_path), "--quiet"]) == 128 + number
    assert (
        capsys.readouterr().err
        == f"Stopped and saved. Continue with: hcapsnet train --resume --out {tmp_path}\n"
    )
    assert signal.getsignal(number) is handler
    progress = RunFolder(tmp_path).read_checkpoint()[1]["progress"]
    assert 4 * len(progress["history"]) + progress["step"] == step
    assert_same_run(resume(tmp_path), unbroken_run)


@pytest.mark.parametrize("optimizer", ["adamw", "nesterov"])
def test_resuming_repeats_dropout_and_validation(corners, tmp_path, monkeypatch, optimizer):
    encode = HCapsNet._encode
    monkeypatch.setattr(HCapsNet, "_encode", lambda m, x: torch.dropout(encode(m, x), 0.3, m.training))
    options = {
        "settings": {"optimizer": optimizer},
        "data_options": hcapsnet.data.DataOptions(val_fraction=0.25),
    }
    unbroken = train(tiny_request(corners, tmp_path / "unbroken", **options))
    at_step(monkeypatch, 5, lambda model: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Interrupted):
        train(tiny_request(corners, tmp_path / "broken", **options))
    torch.manual_seed(123)
    assert_same_run(resume(tmp_path / "broken"), unbroken)
    assert history(unbroken)[0]["val_accuracy"]


def test_resuming_after_kill_9_equals_an_unbroken_run(corners, unbroken_run, tmp_path):
    command = [sys.executable, WORKER, "SIGKILL", "6", str(corners), *TINY_FLAGS, "--out", str(tmp_path)]
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    finished = subprocess.run(command, env=os.environ | threads, capture_output=True, timeout=300)
    assert finished.returncode == -signal.SIGKILL, finished.stderr
    assert len(history(tmp_path)) == 1
    (tmp_path / ".checkpoint.pt.partial").write_bytes(b"half a checkpoint")
    assert_same_run(resume(tmp_path), unbroken_run)


def test_long_epochs_are_saved_on_the_way(corners, unbroken_run, tmp_path):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setitem(saving._CHECKPOINT_INTERVAL, "cpu", 0.0)
        patch.setattr(saving, "_CHEAP_CHECKPOINT", float("inf"))
        at_step(patch, 3, lambda model: 1 / 0)
        train(tiny_request(corners, tmp_path))
    assert RunFolder(tmp_path).read_checkpoint()[1]["progress"]["step"] == 2
    assert_same_run(resume(tmp_path), unbroken_run)


def test_a_crash_before_the_first_checkpoint_resumes_from_the_start(corners, unbroken_run, tmp_path):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        at_step(patch, 1, lambda model: 1 / 0)
        train(tiny_request(corners, tmp_path))
    with pytest.raises(UsageError, match=r"has no checkpoint\.pt yet"):
        hcapsnet.load(tmp_path)
    assert_same_run(resume(tmp_path), unbroken_run)


def test_a_full_disk_keeps_the_last_whole_checkpoint(corners, unbroken_run, tmp_path):
    def full_for_large_files(descriptor):
        if os.fstat(descriptor).st_size > 10_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(UsageError, match=r"No space left.*is kept.*--resume"),
    ):
        at_step(patch, 5, lambda model: patch.setattr(os, "fsync", full_for_large_files))
        train(tiny_request(corners, tmp_path))
    assert len(history(tmp_path)) == 1
    assert not list(tmp_path.glob(".*.partial"))
    assert_same_run(resume(tmp_path), unbroken_run)
    assert [json.loads(line)["epoch"] for line in (tmp_path / "history.jsonl").read_text().splitlines()] == [
        1,
        2,
    ]


@pytest.mark.parametrize("step", [6, 8])
def test_a_non_finite_loss_or_weight_stops_and_keeps_the_last_good_checkpoint(
    corners, tmp_path, monkeypatch, step
):
    at_step(monkeypatch, step, lambda model: model.encoder[0][0].weight[0].fill_(torch.nan))
    with pytest.raises(
        UsageError, match=r"stopped being finite in epoch 2; try .*\. The last good checkpoint is kept"
    ):
        train(tiny_request(corners, tmp_path))
    assert len(history(tmp_path)) == 1
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path).values())


def test_a_run_is_replaced_only_on_request(corners, tmp_path):
    train(tiny_request(corners, tmp_path))
    (tmp_path / "notes.txt").write_text("mine")
    before = snapshot(tmp_path)
    for request, message in [
        (tiny_request(corners, tmp_path), "already holds a run"),
        (tiny_request("missing", tmp_path, overwrite=True), "not a folder"),
        (tiny_request(corners, tmp_path, {"encoder": "X"}, overwrite=True), "not a layer"),
        (tiny_request(corners, tmp_path, resume=True, seed=5), "seed 5: the run was started with 0"),
        (tiny_request(corners, tmp_path, {"width": 2}, resume=True), "width 2.0"),
        (tiny_request(corners, tmp_path, {"epochs": 1}, resume=True), "has reached 2"),
        (
            tiny_request(corners, tmp_path, resume=True, data_options=DataOptions(test_limit=1)),
            "test_limit 1",
        ),
    ]:
        with pytest.raises(UsageError, match=message):
            train(request)
    resume(tmp_path)
    assert snapshot(tmp_path) == before
    train(tiny_request(corners, tmp_path, {"epochs": 1}, overwrite=True))
    assert len(history(tmp_path)) == 1
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["config.json", "checkpoint.pt", "metrics.json"])
def test_another_programs_files_are_never_replaced(corners, tmp_path, name):
    (tmp_path / name).write_text('{"mine": true}')
    with pytest.raises(UsageError, match=f"holds {name}, but no run"):
        train(tiny_request(corners, tmp_path, overwrite=True))
    assert snapshot(tmp_path) == {name: b'{"mine": true}'}


def test_a_new_run_keeps_a_tensorboard_folder_that_it_finds(corners, tmp_path):
    (tmp_path / "tensorboard").mkdir()
    (tmp_path / "tensorboard" / "events").write_text("mine")
    train(tiny_request(corners, tmp_path))
    assert (tmp_path / "tensorboard" / "events").read_text() == "mine"


def test_two_trainers_cannot_share_a_folder(corners, tmp_path):
    with RunFolder(tmp_path).locked(), pytest.raises(UsageError, match="another process is training"):
        train(tiny_request(corners, tmp_path))


def test_default_folders_are_numbered_and_the_last_is_resumed(corners, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = [train(tiny_request(corners, None, resume=resuming)) for resuming in (True, False, True)]
    assert runs == [Path("runs/corners"), Path("runs/corners-2"), Path("runs/corners-2")]


def test_a_run_can_be_extended_on_moved_data_but_not_on_other_data(corners, tmp_path):
    run = train(tiny_request(corners, tmp_path / "run"))
    with pytest.raises(UsageError, match="are not those that the run was started with"):
        resume(run, data=write_corners(tmp_path / "other", per_class=9), settings={"epochs": 3})
    resume(run, data=write_corners(tmp_path / "moved"), settings={"epochs": 3})
    assert RunFolder(run).read_metrics()["epochs"] == 3
    assert RunFolder(run).read_config().data.source == str(tmp_path / "moved")


def test_a_finished_run_remembers_where_its_data_has_moved(tmp_path, unbroken_run):
    run = train(tiny_request(write_corners(tmp_path / "old"), tmp_path / "run"))
    moved = (tmp_path / "old").rename(tmp_path / "new")
    with pytest.raises(UsageError, match="no longer at"):
        resume(run)
    resume(run, data=moved)
    assert hcapsnet.load(run).evaluate()["images"] == 8
    assert_same_run(run, unbroken_run)


def test_training_leaves_the_callers_random_numbers_alone(corners, unbroken_run, tmp_path):
    state = torch.get_rng_state()
    other = train(tiny_request(corners, tmp_path, seed=1))
    assert torch.get_rng_state().equal(state)
    assert history(other) != history(unbroken_run)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_bad_checkpoints_are_refused_without_running_code(unbroken_run, tmp_path):
    checkpoint, good = tmp_path / "checkpoint.pt", RunFolder(unbroken_run).read_checkpoint()[1]
    for write, message in [
        (lambda: torch.save({**good, "extra": Trap(tmp_path / "sprung")}, checkpoint), "damaged"),
        (lambda: checkpoint.write_bytes(pickle.dumps(Trap(tmp_path / "sprung"))), "damaged"),
        (lambda: checkpoint.write_bytes((unbroken_run / "checkpoint.pt").read_bytes()[:5000]), "damaged"),
        (lambda: torch.save(good["model"], checkpoint), "not written by this program"),
        (lambda: torch.save({**good, "format": 2}, checkpoint), "upgrade hcapsnet"),
        (lambda: torch.save({**good, "model": {}}, checkpoint), "do not fit"),
    ]:
        write()
        with pytest.raises(UsageError, match=message):
            hcapsnet.load(tmp_path)
    assert not (tmp_path / "sprung").exists()


def test_one_flipped_bit_in_the_weights_is_noticed(corners, tmp_path):
    with torch.utils.serialization.config.patch("save.compute_crc32", False):  # a caller's own choice
        train(tiny_request(corners, tmp_path))
    weight = hcapsnet.load(tmp_path, "cpu").model.branches[0].routing.weight.detach()
    content = bytearray((tmp_path / "checkpoint.pt").read_bytes())
    content[content.index(weight.numpy().tobytes())] ^= 1
    (tmp_path / "checkpoint.pt").write_bytes(content)
    for use in (hcapsnet.load, lambda run: resume(run, settings={"epochs": 3})):
        with pytest.raises(UsageError, match="damaged"):
            use(tmp_path)
    train(tiny_request(corners, tmp_path, overwrite=True))


@pytest.mark.gpu
@pytest.mark.parametrize(("first", "second"), [("cuda", "cuda"), ("cpu", "cuda"), ("cuda", "cpu")])
def test_a_run_resumes_on_another_device(corners, unbroken_run, tmp_path, monkeypatch, first, second):
    monkeypatch.setitem(saving._STEPS_BETWEEN_POLLS, "cuda", 1)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(HCapsNet, "start_epoch", lambda *_: signal.raise_signal(signal.SIGTERM))
        train(tiny_request(corners, tmp_path, {"precision": "float32"}, device=first))
    train(TrainConfig(out=tmp_path, resume=True, device=second, quiet=True))
    found, expected = ([record["loss"] for record in history(run)] for run in (tmp_path, unbroken_run))
    assert found == pytest.approx(expected, rel=0.01)
