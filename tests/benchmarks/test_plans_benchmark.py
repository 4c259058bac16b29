"""The logic of the plans' benchmark, on a tiny shape."""

import host_shim
import plans
import pytest

pytestmark = pytest.mark.slow

TINY = ["--shapes", "3,5,8,2,16,2", "--precisions", "float32", "--budget", "0.001"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_plan_is_timed(capsys, monkeypatch, device):
    if device == "cpu":
        host_shim.use_cuda_sources(monkeypatch)
    plans.main([*TINY, "--device", device])
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines() if line.startswith("| float32")]
    names = {row[1].strip() for row in rows}
    assert {"float32", "float32-large", "float32-fused", "float32-fused-large"} <= names
    assert all(float(row[4]) < 1e-5 for row in rows)


def test_a_cpu_has_none(capsys):
    plans.main([*TINY, "--device", "cpu"])
    assert "Only a GPU has plans" in capsys.readouterr().out
