"""The GPU notebook's cells, on a CPU and at a small size."""

import importlib.util
import json
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

NOTEBOOK = json.loads((Path(__file__).parents[2] / "examples/gpu.ipynb").read_text(encoding="utf-8"))
PARAMETERS, INSTALL, *OTHERS = [
    "".join(cell["source"]) for cell in NOTEBOOK["cells"] if cell["cell_type"] == "code"
]
SMALL = """
CHANNELS, BATCH_SIZE, TIMED_STEPS = 8, 4, 1
TRAIN += "--set width=0.25 --train-limit 64 --test-limit 20 --epochs 1".split()
"""


@pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").is_dir(), reason="needs dataset-fashion-mnist"
)
def test_the_last_cell_reports_every_step(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "notebook"}
    for cell in (PARAMETERS, SMALL, INSTALL, *OTHERS):
        capsys.readouterr()
        exec(cell, names)
    block = capsys.readouterr().out
    assert re.findall(r"exit status (\d+)", block) == ["0", "0", "0"]
    assert "agree with the reference" in block and "from_weight" in block and "20 test images" in block
    assert float(re.search(r"on the (?:cpu|cuda) path: .* at most (\S+)\.", block)[1]) < 1e-3


def test_a_wrong_source_stops_the_notebook(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    for variable in ("HCAPSNET_CUDA", "HCAPSNET_CUDA_ARCHITECTURES"):
        monkeypatch.setenv(variable, "")  # so that the cell's values are undone
    with pytest.raises(RuntimeError, match="Check SOURCE"):
        exec(INSTALL, {"SOURCE": str(tmp_path)})
