"""A run's file that lacks a key is refused in one line, with its name and the way out."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch

import hcapsnet
from hcapsnet.cli import main
from hcapsnet.errors import UsageError
from hcapsnet.reproduce import figures
from hcapsnet.runs.folder import RunFolder
from hcapsnet.runs.summary import metrics_table

FIRST_RELEASE = Path(__file__).with_name("format-1-run")


def without_each_key(stored):
    """(key, a copy of `stored` that lacks it) at every depth. Of a list, only the first item is searched."""
    if isinstance(stored, list) and stored:
        yield from ((key, [item, *stored[1:]]) for key, item in without_each_key(stored[0]))
    for key, value in stored.items() if isinstance(stored, dict) else ():
        yield key, {other: stored[other] for other in stored if other != key}
        yield from ((inner, {**stored, key: rest}) for inner, rest in without_each_key(value))


def refusal(capsys, *words):
    assert main(list(map(str, words))) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_metrics_without_any_one_key_are_refused_or_usable(unbroken_run, tmp_path):
    folder, refused = RunFolder(tmp_path), set()
    for key, damaged in without_each_key(RunFolder(unbroken_run).read_metrics()):
        (tmp_path / "metrics.json").write_text(json.dumps(damaged))
        try:
            metrics_table(folder.read_metrics())
            figures.of_run(folder)
        except UsageError as error:
            assert "metrics.json is damaged" in str(error) and "--resume" in str(error)
            refused.add(key)
    first = json.loads((FIRST_RELEASE / "metrics.json").read_text())
    assert refused >= {key for key, _ in without_each_key(first)}


def test_the_way_out_of_damaged_metrics_works(unbroken_run, tmp_path, capsys):
    run = shutil.copytree(unbroken_run, tmp_path / "run")
    metrics = RunFolder(run).read_metrics()
    expected = metrics.pop("decodings")
    RunFolder(run).write_metrics(metrics)
    for command in (["report", run], ["train", "--resume", "--out", run]):
        line = refusal(capsys, *command)
        assert "`decodings`" in line and line.endswith(RunFolder(run).resume_command())
    (run / "metrics.json").unlink()
    assert main(["train", "--resume", "--out", str(run), "--device", "cpu"]) == 0
    assert RunFolder(run).read_metrics()["decodings"] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [
        "format",
        "config",
        "config/seed",
        "config/data/source",
        "config/hierarchy/paths",
        "model",
        "model/pixel_mean",
        "optimizer",
        "totals",
        "progress",
        "progress/step",
        "progress/history",
    ],
)
@pytest.mark.parametrize("removed", [True, False])
def test_a_checkpoint_with_a_key_missing_or_null_is_not_resumed(
    unbroken_run, tmp_path, capsys, path, removed
):
    part = stored = copy.deepcopy(torch.load(unbroken_run / "checkpoint.pt"))
    *above, key = path.split("/")
    for name in above:
        part = part[name]
    if removed:
        del part[key]
    else:
        part[key] = None
    torch.save(stored, tmp_path / "checkpoint.pt")
    line = refusal(capsys, "train", "--resume", "--out", tmp_path, "--epochs", 3)
    assert "checkpoint.pt is damaged" in line and line.endswith("or train again")


def test_a_checkpoint_stripped_of_its_training_state_still_predicts(unbroken_run, tmp_path, capsys):
    stored = torch.load(unbroken_run / "checkpoint.pt")
    torch.save({key: stored[key] for key in ("format", "config", "model")}, tmp_path / "checkpoint.pt")
    pixels = torch.zeros(1, 1, 8, 8, dtype=torch.uint8)
    torch.testing.assert_close(
        hcapsnet.load(tmp_path).scores(pixels), hcapsnet.load(unbroken_run).scores(pixels)
    )
    assert "`progress`" in refusal(capsys, "report", tmp_path)
