import csv
import dataclasses
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_support import CORNERS, TINY_FLAGS, corner_picture, history, tiny_request, write_corners

import hcapsnet
from hcapsnet.cli import arguments, main
from hcapsnet.data import DataOptions
from hcapsnet.errors import UsageError
from hcapsnet.runs.folder import RunFolder
from hcapsnet.runs.outputs import REPORT
from hcapsnet.training import train
from hcapsnet_ext import routing_path


@pytest.fixture
def command(capsys):
    def run(*words, status=0):
        found = main([str(word) for word in words])
        output = capsys.readouterr()
        assert found == status, output.err
        return output

    return run


def test_help_does_not_import_torch():
    script = Path(__file__).parents[3] / "python" / "train.py"
    finished = subprocess.run(
        [sys.executable, "-X", "importtime", script, "--help"], capture_output=True, text=True
    )
    assert finished.returncode == 0
    assert finished.stdout.startswith("usage: hcapsnet train")
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "hcapsnet.cli" in imported
    assert "torch" not in imported


def test_every_data_option_has_a_flag():
    assert set(arguments._DATA_FLAGS) == {field.name for field in dataclasses.fields(DataOptions)}


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_train_says_what_runs_and_writes_a_run(command, corners, tmp_path, backend):
    flags = [
        "--out",
        tmp_path,
        "--backend",
        backend,
        "--epochs",
        3,
        "--set",
        "steps_per_epoch=2",
        "--tensorboard",
    ]
    output = command("train", corners, *TINY_FLAGS, *flags)
    path = routing_path("cpu", backend)
    for text in (
        "Recipe   quick: 3 epochs",
        "Device   cpu",
        f"Routing  dynamic (backend: {path})",
        "Epoch 3/3",
        "exact match",
    ):
        assert text in output.out
    assert "step/s" in output.err

    metrics, config = (json.loads((tmp_path / name).read_text()) for name in ("metrics.json", "config.json"))
    assert (metrics["backend"], metrics["steps"], metrics["format"]) == (path, 6, 1)
    assert list(metrics["accuracy"]) == config["hierarchy"]["level_names"]
    assert metrics["decodings"]["path"]["hierarchical"]["consistency"] == 1
    assert (config["recipe"]["epochs"], config["architecture"]["encoder"]) == (3, "C8 P")
    logged = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in logged] == pytest.approx(
        [record["loss"] for record in history(tmp_path)]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "COMMAND"),
        (["fly"], "invalid choice"),
        (["train"], "name the data"),
        (["train", "--resume", "--out", "nothing"], "no run to resume"),
        (["train", "fashion"], "did you mean 'fashion-mnist'"),
        (["train", "DATA", "--epochs", "many"], "invalid int value"),
        (["train", "DATA", "--epochs", "0"], "epochs must be a whole number of at least 1"),
        (["train", "DATA", "--model", "resnet"], "unknown model"),
        (["train", "DATA", "--recipe", "slow"], "quick, paper, fast"),
        (["train", "DATA", "--recipe", "fine-tune"], "needs a --backbone"),
        (["train", "DATA", "--set", "widht=2"], "did you mean 'width'"),
        (["train", "DATA", "--set", "width"], "KEY=VALUE"),
        (["train", "DATA", "--seed", "-1"], "seed must be"),
        (["train", "DATA", "--device", "gpu"], "not a device"),
        (["train", "DATA", "--device", "cuda:99"], "not available"),
        (["train", "DATA", "--resume", "--overwrite"], "choose one"),
        (["train", "DATA", "--out", "IMAGE"], "cannot use"),
        (["evaluate", "nothing"], "not a run folder"),
        (["predict", "RUN", "nothing.png"], "does not exist"),
        (["predict", "RUN", "IMAGE", "--min-score", "50"], "between 0 and 1"),
        (["predict", "RUN", "IMAGE", "--json", "--csv"], "not allowed with"),
        (["export", "RUN", "--out", "IMAGE"], "end in .onnx"),
        (["report", "RUN", "--out", "report.pdf"], "end in .html"),
        (["train", "DATA", "--heirarchy", "x.csv"], "--heirarchy x.csv (see hcapsnet train --help)"),
        (["train", "--resume", "RUN"], "continue it with: hcapsnet train --resume --out"),
        (["train", ""], "DATA is empty"),
        (["train", "DATA", "--out", ""], "--out is empty"),
        (["train", "not yet read", "--out", "IMAGE"], "0.png is a file"),
    ],
)
def test_a_mistake_prints_one_line(command, corners, learnt_run, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    names = {"DATA": corners, "RUN": learnt_run, "IMAGE": corners / "top/left/0.png"}
    output = command(*(names.get(word, word) for word in words), status=2)
    assert message in output.err
    assert output.err.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_one_class_is_refused(command, tmp_path):
    data = write_corners(tmp_path / "data")
    shutil.rmtree(data / "top" / "right")
    assert "has only 'left'" in command("train", data / "top", "--out", tmp_path / "run", status=2).err


def test_evaluate_repeats_the_runs_figures_and_takes_new_data(command, learnt_run, tmp_path):
    stored = RunFolder(learnt_run).read_metrics()
    assert set(stored["accuracy"].values()) == {1.0}
    found = json.loads(command("evaluate", learnt_run, "--json").out)
    assert (found["images"], found["decodings"]) == (8, stored["decodings"])

    moved = write_corners(tmp_path / "moved")
    assert json.loads(command("evaluate", learnt_run, moved, "--moved", "--json").out) == found

    swapped = write_corners(tmp_path / "new", per_class=3, seed=1)
    for old, new in (("left", "spare"), ("right", "left"), ("spare", "right")):
        (swapped / "top" / old).rename(swapped / "top" / new)
    found = json.loads(command("evaluate", learnt_run, swapped, "--json").out)
    assert (found["images"], list(found["accuracy"].values())) == (12, [1.0, 0.5])
    assert "Severity of mistakes: 1.00" in command("evaluate", learnt_run, swapped).out
    text = command("evaluate", learnt_run).out
    assert "argmax" in text and "Best valid path" in text


def test_predict_in_three_forms(command, learnt_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corner_picture("bottom/right", np.random.default_rng(1)).resize((50, 30)).convert("RGB").save("=1+1.JPG")
    levels = hcapsnet.load(learnt_run).hierarchy.level_names
    (record,) = json.loads(command("predict", learnt_run, ".", "--json").out)
    assert record["classes"] == dict(zip(levels, ["bottom", "bottom/right"], strict=True))

    (row,) = csv.DictReader(io.StringIO(command("predict", learnt_run, "=1+1.JPG", "--csv").out))
    assert (row["image"], row[levels[0]]) == ("'=1+1.JPG", "bottom")
    assert float(row[f"{levels[1]}_score"]) == pytest.approx(record["scores"][levels[1]], abs=1e-4)
    assert "unsure" in command("predict", learnt_run, ".", "--min-score", 1).out

    Path("0 broken.png").write_text("not a picture")
    output = command("predict", learnt_run, ".", status=1)
    assert output.out.startswith("=1+1.JPG: bottom (0.")
    assert "cannot read 0 broken.png" in output.err


def test_a_checkpoint_alone_predicts_from_files_pictures_and_pixels(corners, learnt_run, tmp_path):
    shutil.copy(learnt_run / "checkpoint.pt", tmp_path)
    classifier = hcapsnet.load(tmp_path)
    files = [corners / name / "0.png" for name in CORNERS]
    pictures = [Image.open(file).copy() for file in files]
    pixels = torch.from_numpy(np.stack(pictures))[:, None]
    expected = classifier.predict(files)
    assert [list(prediction.classes.values())[-1] for prediction in expected] == list(CORNERS)
    assert classifier.predict(pixels) == classifier.predict([*pictures[:2], *files[2:]]) == expected
    assert classifier.predict(files[0])[0].classes == expected[0].classes
    assert classifier.predict([]) == []
    with pytest.raises(UsageError, match=r"uint8 \[N, 1, 8, 8\]"):
        classifier.predict(pixels.float())


@pytest.mark.slow
def test_ragged_and_partly_labelled_folders_train(tmp_path):
    data = write_corners(tmp_path / "data")
    for file in (data / "top" / "right").iterdir():
        file.rename(data / "top" / file.name)
    (data / "bottom" / "left").rename(data / "alone")
    run = train(tiny_request(data, tmp_path / "run", {"epochs": 15, "learning_rate": 0.02}))
    assert set(RunFolder(run).read_metrics()["accuracy"].values()) == {1.0}
    assert list(hcapsnet.load(run).predict(data / "alone" / "0.png")[0].classes.values()) == ["alone"]


@pytest.mark.slow
def test_the_exported_model_gives_the_same_scores_at_any_batch_size(command, learnt_run, tmp_path):
    path = tmp_path / "model.onnx"
    command("export", learnt_run, "--out", path)
    classifier, session = hcapsnet.load(learnt_run, "cpu"), onnxruntime.InferenceSession(path)
    for batch in (1, 5):
        pixels = torch.randint(
            256, (batch, 1, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
        )
        *found, _ = map(torch.from_numpy, session.run(None, {"pixels": pixels.numpy()}))
        torch.testing.assert_close(found, classifier.scores(pixels))
    labels = json.loads(session.get_modelmeta().custom_metadata_map["hierarchy"])
    assert labels["classes"] == [list(level) for level in classifier.hierarchy.classes]
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    assert b".py" not in path.read_bytes()


@pytest.mark.slow
def test_report_lands_in_the_run_folder(command, learnt_run, tmp_path):
    run = shutil.copytree(learnt_run, tmp_path / "run")
    assert command("report", run).out == f"Wrote {run / 'report.html'}\n"
    assert "bottom/left" in (run / "report.html").read_text(encoding="utf-8")
    assert REPORT.place(tmp_path / "new") == tmp_path / "new" / "report.html"


@pytest.mark.parametrize(("well", "status"), [(True, 0), (False, 1)])
def test_doctor_passes_on_the_diagnosis(command, monkeypatch, well, status):
    monkeypatch.setattr("hcapsnet_ext.diagnosis.diagnose", lambda: (["one", "two"], well))
    assert command("doctor", status=status).out == "one\ntwo\n"
