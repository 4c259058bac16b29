"""Commands replace only what they wrote, and a run keeps no file that describes other weights."""

import shutil

import pytest
from training_support import tiny_request

from hcapsnet.cli import main
from hcapsnet.training import train

pytestmark = pytest.mark.slow

DERIVED = ["model.onnx", "report.html"]


@pytest.fixture(scope="module")
def exported(unbroken_run, tmp_path_factory):
    run = shutil.copytree(unbroken_run, tmp_path_factory.mktemp("exported") / "run")
    assert main(["export", str(run)]) == main(["report", str(run)]) == 0
    return run


@pytest.mark.parametrize(
    ("changes", "left"),
    [
        ({"overwrite": True}, []),
        ({"resume": True, "settings": {"epochs": 3}}, []),
        ({"resume": True}, DERIVED),
    ],
)
def test_new_weights_remove_the_old_report_and_export(exported, corners, tmp_path, changes, left):
    run = shutil.copytree(exported, tmp_path / "run")
    train(tiny_request(shutil.copytree(corners, tmp_path / "moved"), run, **changes))
    assert [name for name in DERIVED if (run / name).exists()] == left


def test_somebody_elses_files_are_neither_replaced_nor_removed(
    exported, corners, tmp_path, monkeypatch, capsys
):
    run = shutil.copytree(exported, tmp_path / "run")
    monkeypatch.chdir(run)
    names = [*DERIVED, "accuracy.md", "xi.csv"]
    for name in names:
        (run / name).write_text("mine")
    for words in (
        ["export", "."],
        ["report", ".", str(exported)],
        ["report", str(exported), "--out", "report.html"],
        ["reproduce", "accuracy", "--tables-only", "--out", "."],
        ["reproduce", "xi", "--tables-only", "--out", "."],
    ):
        assert main(words) == 2
        assert "was not written by hcapsnet" in capsys.readouterr().err
    train(tiny_request(corners, run, overwrite=True))
    assert {(run / name).read_text() for name in names} == {"mine"}


def test_our_own_report_is_replaced(exported, tmp_path):
    page = shutil.copy(exported / "report.html", tmp_path / "page.html")
    page.write_bytes(page.read_bytes() + b"outdated")
    assert main(["report", str(exported), "--out", str(page)]) == 0
    assert b"outdated" not in page.read_bytes()
