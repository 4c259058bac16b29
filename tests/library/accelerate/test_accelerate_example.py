import re
import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "examples/accelerate_capsnet.py"


@pytest.mark.slow
def test_the_example_replaces_its_layer_and_prints_both_times(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["", "--channels=4", "--types=1", "--batch-size=3", "--steps=1"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    assert "replaced digits: dynamic routing (I=36, D=8, J=10, E=16)" in printed
    assert re.search(r"whole step: [\d.]+ ms before, [\d.]+ ms after", printed)
