import argparse
import sys

import pytest
import torch
import training
import training_recipes
from training_support import TINY, history, tiny_request, write_corners

from hcapsnet.reproduce.study import Budget
from hcapsnet.training import train
from hcapsnet.training.step import Objective

pytestmark = pytest.mark.slow

PLAIN, _, NATIVE = training.contenders(torch.device("cpu"))


@pytest.fixture
def arguments(tmp_path):
    settings = [f"{name}={value}".replace("'", '"') for name, value in TINY.items()]
    data = write_corners(tmp_path / "data")
    return argparse.Namespace(data=data, device="cpu", set=settings, recipe="quick", target=101, steps=2)


def test_the_time_to_accuracy_is_that_of_the_loop_that_ships(arguments, tmp_path):
    session = training.Session(NATIVE, arguments, to_accuracy=True)
    list(session.events)
    shipped = history(train(tiny_request(arguments.data, tmp_path / "run")))
    assert [line["loss"] for line in session.trainer.progress.history] == [line["loss"] for line in shipped]
    ours, plain = (training.time_to_accuracy(loop, arguments) for loop in (NATIVE, PLAIN))
    assert (ours["epochs"], ours["reached"], ours["accuracy"]) == (2, False, plain["accuracy"])
    assert "| 101 | False |" in training.as_table({"ours": ours})


@pytest.mark.parametrize("contender", [PLAIN, NATIVE])
def test_the_steps_outlast_a_short_recipe(arguments, monkeypatch, contender):
    steps = []
    monkeypatch.setattr(training.StepDone, "__init__", lambda _, number: steps.append(number))
    row = training.time_steps(contender, arguments)
    assert len(steps) == training.WARM_UP_STEPS + 2 * training.REPEATS
    assert row["least_ms"] <= row["step_ms"] <= row["most_ms"]


def test_a_loop_that_fell_back_is_not_timed_under_its_name(arguments, monkeypatch):
    monkeypatch.setattr(Objective, "compile", lambda objective, **_: setattr(objective, "forward", None))
    with pytest.raises(training.Unavailable):
        training.time_steps(NATIVE._replace(settings={"compile": True}), arguments)


def test_the_recipes_are_compared_on_the_hold_out(tmp_path, monkeypatch, capsys):
    for top in ("train", "test"):
        for name in ("Bag", "Coat"):
            write_corners(tmp_path / "all" / top / name, per_class=20, seed=list((top + name).encode()))
            (tmp_path / top).mkdir(exist_ok=True)
            (tmp_path / "all" / top / name / "top" / "left").rename(tmp_path / top / name)
    monkeypatch.setattr(training_recipes, "BUDGET", Budget(TINY, {"val_fraction": 0.1}))
    monkeypatch.setattr(sys, "argv", ["", "--rows", "3", "--seeds", "2", "--data-dir", str(tmp_path)])
    scored = []
    summarise = training_recipes.summarise
    monkeypatch.setattr(training_recipes, "summarise", lambda *a: scored.append(len(a[2])) or summarise(*a))
    training_recipes.main()
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith("| `quick init_std=0.1` |") and last.count("±") == len(training_recipes.COLUMNS)
    assert scored == [4, 4]
