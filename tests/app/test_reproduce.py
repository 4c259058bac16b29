"""`hcapsnet reproduce`, on tiny stand-ins for the built-in datasets."""

import csv
import json
import statistics
import struct

import numpy as np
import pytest
import torch
from PIL import Image

from hcapsnet.cli import main
from hcapsnet.errors import UsageError
from hcapsnet.reproduce import figures, study
from hcapsnet.reproduce.catalogue import ROWS, TABLES
from hcapsnet.reproduce.study import Study, Trial
from hcapsnet.training.config import with_defaults
from hcapsnet.training.saving import Saver

pytestmark = pytest.mark.slow

BUDGET = ["--set", "width=0.03", "--set", "batch_size=10", "--epochs", "2"]


@pytest.fixture(scope="module")
def fashion(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("fashion_[files]"), np.random.default_rng(0)
    for prefix in ("train", "t10k"):
        images = rng.integers(0, 256, (20, 12, 12), dtype=np.uint8)
        header = struct.pack(">4I", 0x803, *images.shape)
        (folder / f"{prefix}-images-idx3-ubyte").write_bytes(header + images.tobytes())
        (folder / f"{prefix}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2I", 0x801, 20) + bytes(range(10)) * 2
        )
    return folder


@pytest.fixture
def reproduce(fashion, tmp_path):
    def run(*words, budget=BUDGET):
        data = ["--datasets", "fashion-mnist", "--data-dir", str(fashion), "--device", "cpu", "--quiet"]
        return main(["reproduce", *data, "--out", str(tmp_path), "--seeds", "0", *budget, *words])

    return run


@pytest.fixture
def trained(monkeypatch):
    """The folder of each run that the command trains."""
    folders, train = [], study.train
    monkeypatch.setattr(study, "train", lambda request: (folders.append(request.out), train(request)))
    return folders


def records(path):
    with open(path, newline="", encoding="utf-8") as file:
        return {(row["dataset"], row["row"], row["figure"]): row for row in csv.DictReader(file)}


def test_tables_hold_the_mean_the_spread_and_the_published_figure(reproduce, trained, tmp_path):
    assert reproduce("accuracy", "hierarchical", "per-level", "--rows", "b-cnn", "--seeds", "0,1,2") == 0
    ours = [100 * json.loads((run / "metrics.json").read_text())["accuracy"]["medium"] for run in trained]
    assert len(ours) == 3 and len(set(ours)) > 1
    mean, deviation = statistics.mean(ours), statistics.stdev(ours)

    found = records(tmp_path / "accuracy.csv")
    row = found["fashion-mnist", "b-cnn", "medium accuracy"]
    numbers = [float(row[name]) for name in ("mean", "deviation", "published", "runs")]
    assert numbers == pytest.approx([mean, deviation, 96.51, 3], abs=1e-4)
    assert row["budget"] == "batch_size=10 epochs=2 width=0.03"
    assert found["cifar100", "h-capsnet", "fine accuracy"]["mean"] == ""
    for name, figure in (("hierarchical", "hierarchical F1"), ("per-level", "coarse F1")):
        row = records(tmp_path / f"{name}.csv")["fashion-mnist", "b-cnn", figure]
        assert row["mean"] and row["published"]

    page = (tmp_path / "accuracy.md").read_text(encoding="utf-8")
    expected = [f"| {mean:.2f} ± {deviation:.2f} (96.51) |", "| 0, 1, 2 | 4 × 10 |", "not run (67.86)"]
    expected += ["`--set batch_size=10 --set epochs=2 --set width=0.03`", r"fashion\_\[files\]"]
    assert [text for text in expected if text not in page] == []
    for kind in ("accuracy", "loss-weights"):
        assert f"(accuracy-fashion-mnist-{kind}.png)" in page
        assert Image.open(tmp_path / f"accuracy-fashion-mnist-{kind}.png").width > 100


def test_it_resumes_shares_runs_and_keeps_budgets_apart(reproduce, trained, tmp_path, monkeypatch, capsys):
    command, poll = ["ablations", "--rows", "h-capsnet,neither"], Saver._poll

    def stop_in_the_second_run(saver, stop, save):
        stop.signal_number = 2 * (len(trained) == 2)
        poll(saver, stop, save)

    monkeypatch.setattr(Saver, "_poll", stop_in_the_second_run)
    assert reproduce(*command) == 130
    assert "The same command continues" in capsys.readouterr().err
    assert records(tmp_path / "ablations.csv")["fashion-mnist", "h-capsnet", "fine accuracy"]["runs"] == "1"
    assert reproduce(*command) == 0
    assert reproduce("recipes", "--rows", "h-capsnet") == 0
    assert [run.parent.name for run in trained] == ["h-capsnet", "neither", "neither"]
    ours = {key[2]: row["mean"] for key, row in records(tmp_path / "recipes.csv").items() if row["mean"]}
    assert set(ours) == set(TABLES["recipes"].columns)
    assert float(ours["path consistency"]) == 100
    assert float(ours["training seconds"]) > 0

    assert reproduce("ablations", "--tables-only", budget=[]) == 0
    assert len(trained) == 3
    assert "Full budget" in (tmp_path / "ablations.md").read_text(encoding="utf-8")
    assert {row["runs"] for row in records(tmp_path / "ablations.csv").values()} == {"0"}


def test_the_stacking_table_measures_the_layers(reproduce, tmp_path):
    assert reproduce("stacking") == 0
    page = (tmp_path / "stacking.md").read_text(encoding="utf-8")
    rows = [line.strip("| ").split(" | ") for line in page.splitlines() if "| class |" in line]
    lengths = {name.strip("`"): float(length) for name, _, length, _ in rows}
    assert lengths["stacked-naive"] < 1e-10 < lengths["baseline"] < 0.1 < lengths["stacked"]


def test_a_failed_run_does_not_stop_the_others(reproduce, tmp_path, monkeypatch, capsys):
    train = study.train

    def diverge_once(request):
        if request.seed == 0:
            raise UsageError("the loss stopped being finite")
        train(request)

    monkeypatch.setattr(study, "train", diverge_once)
    assert reproduce("ablations", "--rows", "neither", "--seeds", "0,1") == 1
    assert "neither on fashion-mnist, seed 0 failed" in capsys.readouterr().err
    assert records(tmp_path / "ablations.csv")["fashion-mnist", "neither", "fine accuracy"]["runs"] == "1"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["acuracy"], "unknown table 'acuracy'; did you mean 'accuracy'"),
        (["xi", "--rows", "b-cnn"], "unknown row 'b-cnn'"),
        (["xi", "--datasets", "cifar100"], "unknown dataset 'cifar100'"),
        (["xi", "--seeds", "0,-1"], "--seeds takes whole numbers"),
        (["xi", "--set", "widht=1"], "did you mean 'width'"),
        (["xi", "--set", "ensemble=2"], "ensemble defines the row 4-ensemble"),
        (["accuracy", "--set", "dropout=2"], "dropout must be a number between 0 and 1"),
        (["accuracy", "--datasets", "cifar10,cifar100"], "--data-dir takes NAME=DIR"),
        (["accuracy", "--data-dir", "fashion-mnist=nowhere"], "nowhere is not a folder"),
    ],
)
def test_mistakes_are_named_before_anything_is_trained(reproduce, tmp_path, capsys, words, cause):
    assert reproduce(*words) == 2
    assert cause in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_every_row_is_listed_valid_and_different(tmp_path, capsys):
    assert main(["reproduce"]) == 0
    listed = {line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith("  ")}
    assert listed == {"datasets:", *ROWS}
    requests = [Study(tmp_path).request(Trial("cifar10", row, 0)) for row in ROWS]
    for request in requests:
        with_defaults(request, torch.device("cpu"))
    assert len({(r.model, r.recipe, str(r.settings)) for r in requests}) == len(ROWS)


def test_rows_follow_the_dataset(tmp_path):
    planned = Study(tmp_path, data_dirs={"cifar10": tmp_path}).request
    assert planned(Trial("cifar100", "b-cnn-augmented", 0)).recipe == "cifar100"
    assert planned(Trial("marine-tree", "b-cnn-augmented", 0)).settings == {"mixup": 0.2, "shift": 0}
    assert planned(Trial("cifar10-dag", "h-capsnet", 0)).data_options.data_dir == str(tmp_path)


def test_every_published_figure_has_a_place_in_a_table():
    places = {
        (d, row, name) for t in TABLES.values() for d in t.datasets for row in t.rows for name in t.columns
    }
    published = {(*key, name) for key, found in figures.published().items() for name in found}
    assert len(published) > 400
    assert published <= places
