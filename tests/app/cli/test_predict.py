import csv
import io
import json
import sys

import pytest

import hcapsnet
from hcapsnet.cli import main, predict
from hcapsnet.runs.classifier import Classifier

READERS = {
    "--json": json.loads,
    "--csv": lambda text: list(csv.DictReader(io.StringIO(text))),
    "--decoding=path": str.splitlines,
}


@pytest.mark.parametrize("form", READERS)
def test_answers_come_as_they_are_found_and_survive_ctrl_c(form, corners, learnt_run, monkeypatch, capsys):
    words = ["predict", str(learnt_run), str(corners), form]
    monkeypatch.setattr(predict, "_FILES_AT_ONCE", 16)
    assert main(words) == 0
    whole = capsys.readouterr()
    assert len(READERS[form](whole.out)) == 40
    assert "0/40" in whole.err

    written, flushed, classify = io.BytesIO(), [], Classifier.predict

    def interrupt_the_second_batch(classifier, pixels, **options):
        if len(pixels):
            flushed.append(written.getvalue().count(b".png"))
        if len(flushed) == 2:
            raise KeyboardInterrupt
        return classify(classifier, pixels, **options)

    monkeypatch.setattr(Classifier, "predict", interrupt_the_second_batch)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written, "utf-8"))
    assert main(words) == 130
    sys.stdout.flush()
    assert flushed == [0, 16]
    assert READERS[form](written.getvalue().decode()) == READERS[form](whole.out)[:16]


def test_the_best_paths_are_ranked(corners, learnt_run, capsys):
    file = corners / "top/left/0.png"
    assert main(["predict", str(learnt_run), str(file), "--top", "3", "--csv"]) == 0
    rows = READERS["--csv"](capsys.readouterr().out)
    (paths,) = hcapsnet.load(learnt_run).best_paths(file, 3)
    assert [(row["rank"], row["fine"]) for row in rows] == [
        (str(rank), path.classes["fine"]) for rank, path in enumerate(paths, 1)
    ]
    assert rows[0]["fine"] == "top/left"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--top", "0"], "at least 1"),
        (["--only", "middle"], "no class 'middle'"),
        (["--only", "left", "--top", "2"], "bottom/left, top/left"),
        (["--only", "top", "--decoding", "argmax"], "cannot go with"),
        (["--top", "2", "--min-score", "0"], "takes no minimum"),
        (["--min-probability", "90"], "between 0 and 1"),
        (["--min-probability", "0.9"], "--val-fraction"),
    ],
)
def test_bad_options_are_refused_before_any_output(flags, message, corners, learnt_run, capsys):
    assert main(["predict", str(learnt_run), str(corners), "--json", *flags]) == 2
    output = capsys.readouterr()
    assert message in output.err and not output.out
