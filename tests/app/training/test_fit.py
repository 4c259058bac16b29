"""The loop on its own, and what it does when a step cannot be compiled or captured."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from training_support import history, tiny_request, tiny_trainer, weights

from hcapsnet.runs.folder import RunFolder
from hcapsnet.training import capture, train
from hcapsnet.training.events import EpochDone, EpochStarted, StepDone
from hcapsnet.training.step import Objective


def assert_trains_like(trainer, run):
    list(trainer.fit())
    torch.testing.assert_close(trainer.model.state_dict(), weights(run), rtol=0, atol=0)


def change_stage_every_epoch(model):
    model.start_epoch = lambda epoch, epochs: setattr(model, "stage", epoch)


def test_fit_trains_as_the_command_does_without_files_or_output(
    corners, unbroken_run, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    events = list(tiny_trainer(corners, None).fit())
    assert [event for event in events if not isinstance(event, EpochDone)] == [
        event for epoch in (1, 2) for event in (EpochStarted(epoch, 0, 4), *map(StepDone, range(1, 5)))
    ]
    assert [event.record["loss"] for event in events[5::6]] == [
        line["loss"] for line in history(unbroken_run)
    ]
    assert not list(tmp_path.iterdir())
    assert capsys.readouterr() == ("", "")


@pytest.mark.slow
@pytest.mark.parametrize("events", [1, 3, 5, 6])
def test_the_state_after_any_event_continues_the_run(corners, unbroken_run, events):
    first, second = tiny_trainer(corners, None), tiny_trainer(corners, None)
    with contextlib.closing(first.fit()) as fit:
        for _ in range(events):
            next(fit)
    second.restore(first.state())
    assert_trains_like(second, unbroken_run)


@pytest.mark.slow
def test_a_compiler_that_fails_costs_one_notice(corners, unbroken_run, tmp_path, monkeypatch, caplog):
    def backend(graph, inputs):
        raise RuntimeError("no working C++ compiler")

    def compile_the_last_sum(objective, **options):  # late in the step, after BatchNorm has changed
        objective.register_forward_hook(
            torch.compile(lambda _, __, out: (out[0] + 0, out[1]), backend=backend)
        )

    monkeypatch.setattr(Objective, "compile", compile_the_last_sum)
    run = train(tiny_request(corners, tmp_path, {"compile": True}))
    (message,) = (record.message for record in caplog.records if record.name == "hcapsnet")
    assert "no working C++ compiler" in message and "--set compile=false" in message
    assert RunFolder(run).read_metrics()["compiled"] is False
    torch.testing.assert_close(weights(run), weights(unbroken_run), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("failing", [None, "without_waiting", "record"])
def test_a_capture_that_fails_costs_one_notice(corners, unbroken_run, monkeypatch, caplog, failing):
    def fail(*_):
        raise RuntimeError("called a synchronizing CUDA operation")

    replays = []
    monkeypatch.setattr(capture, "without_waiting", contextlib.nullcontext)
    monkeypatch.setattr(
        capture, "record", lambda step: SimpleNamespace(replay=lambda: replays.append(step()))
    )
    if failing:
        monkeypatch.setattr(capture, failing, fail)
    trainer = tiny_trainer(corners, None)
    trainer.step.captured = True
    change_stage_every_epoch(trainer.model)
    assert_trains_like(trainer, unbroken_run)
    assert (trainer.step.captured, len(replays)) == ((False, 0) if failing else (True, 8))
    assert ["synchronizing" in text and "cuda_graph=false" in text for text in caplog.messages] == (
        [True] if failing else []
    )
