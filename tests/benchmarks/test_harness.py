"""The harness's logic, on tiny shapes. Nothing here depends on how long anything takes."""

import json
import math
import shutil
from functools import partial
from itertools import groupby
from pathlib import Path

import pytest
import routing
import torch
from harness import accuracy, machine, measure, timing
from harness.case import OTHER, OURS, TRAINING, make_step
from harness.profiling import run_and_weigh
from harness.runner import Runner, _find_library
from routing_benchmark.shapes import select_shapes

import hcapsnet_ext

CPU = torch.device("cpu")


def run(folder, arguments):
    status = routing.main([*arguments.split(), "--budget", "0.001", "--out", str(folder)])
    saved = json.loads((folder / "routing.json").read_text())
    return status, saved, (folder / "routing.md").read_text("utf-8")


@pytest.fixture(autouse=True)
def no_large_copy(monkeypatch):
    monkeypatch.setattr(machine, "copy_rate", lambda device: 1e12)
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)  # its imports take seconds


@pytest.mark.parametrize("votes_at_once", [1, 2**21])
def test_the_truth_is_the_same_in_slices(monkeypatch, votes_at_once):
    monkeypatch.setattr(accuracy, "_VOTES_AT_ONCE", votes_at_once)
    case = routing.make_case(*select_shapes(["7,6,3,4,5,3,logits,mask"], on_gpu=False))
    inputs = case.make_inputs(CPU).converted(torch.float64)
    truth = accuracy.Truth(case.definition, case, inputs, "float32")
    results = [result.detach() for result in make_step(case.definition, inputs, TRAINING)()]
    assert truth.error(results) < 1e-14
    results[1][-1] *= 1.01
    assert not truth.accepts(truth.error(results))


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_run_writes_json_tables_and_a_plot(tmp_path, device):
    status, saved, text = run(
        tmp_path,
        f"--device {device} --precisions float32 --passes forward+backward --shapes 16,64,8,10,16,2 tiny "
        "--profile --contenders hcapsnet einsum broadcast --memory-gb 0.005",
    )
    assert status == 0 and saved["routing path"] == device
    row = saved["rows"][0]
    ours, einsum = row["contenders"][OURS], row["contenders"]["einsum"]
    cells = next(line for line in text.splitlines() if line.startswith("| 16,64,")).split(" | ")
    speedup, times_floor = (float(cell.replace(",", "")) for cell in cells[5:7])
    assert speedup == pytest.approx(einsum["seconds"][1] / ours["seconds"][1], rel=0.01)
    assert times_floor == pytest.approx(ours["seconds"][1] / row["floor"]["seconds"], rel=0.01)
    assert 0 < ours["error"] < 1e-5 and 2 < einsum["working_bytes"] / (4 * 16 * 64 * 10 * 16) < 6
    assert row["kernel_seconds"] and "Time in each kernel at tiny" in text
    assert cells[3] == "may need 0.0144 GB"
    assert (tmp_path / "routing.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("factor", [1.001, math.nan])
def test_a_wrong_gradient_is_not_timed(tmp_path, monkeypatch, factor):
    def faulty(u, weight, *, backend, right=hcapsnet_ext.dynamic_routing, **options):
        if backend != "reference":
            weight = weight.clone()
            weight.register_hook(lambda gradient: gradient * factor)
        return right(u, weight, backend=backend, **options)

    monkeypatch.setattr(hcapsnet_ext, "dynamic_routing", faulty)
    status, saved, text = run(tmp_path, "--device cpu --shapes tiny --passes forward+backward")
    assert status == 1 and list(saved["rows"][0]["contenders"][OURS]) == ["wrong"]
    assert "differs from float64" in text


@pytest.mark.slow
def test_another_checkout_runs_its_own_code(tmp_path):
    other = tmp_path / "other/hcapsnet_ext"
    shutil.copytree(Path(hcapsnet_ext.__file__).parent, other)
    shutil.copy(hcapsnet_ext.build_info()["path"], other)
    with (other / "__init__.py").open("a") as file:
        file.write("dynamic_routing = lambda *a, right=dynamic_routing, **k: 1.5 * right(*a, **k)\n")
    _, saved, text = run(tmp_path, f"--device cpu --shapes tiny --passes forward --against {other.parent}")
    results = saved["rows"][0]["contenders"]
    assert results[OURS]["error"] < 1e-5 and results[OTHER]["error"] == pytest.approx(0.5, abs=1e-4)
    assert all("seconds" in results[name] for name in (OURS, OTHER, "einsum")) and str(other) in text


def test_a_checkout_that_borrows_our_kernels_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(hcapsnet_ext, "__file__", str(tmp_path / "hcapsnet_ext/__init__.py"))
    with pytest.raises(ValueError, match="holds no kernels"):
        _find_library(tmp_path, CPU, "native")


def test_the_other_checkout_is_no_baseline():
    seconds = {OURS: 1, OTHER: 2, "einsum": 5, "factored": 4}
    row = measure.Row(
        None, "float32", TRAINING, {name: {"seconds": [0, s, 9]} for name, s in seconds.items()}
    )
    assert (row.speedup(), row.speedup(OTHER), row.speedup("broadcast")) == (4, 2, None)


def test_contenders_take_turns_and_keep_their_own_times(monkeypatch):
    calls, costs = [], {"quick": 0.125, "slow": 0.25}
    monkeypatch.setattr(timing.time, "perf_counter", lambda: sum(costs[name] for name in calls))
    runner = Runner(CPU, "float32")
    for name in costs:
        runner.enter(name, 4, partial(calls.append, name))
    for turn in range(1, timing.TURNS + 1):
        runner.take_turn(turn)
    assert {name: times["seconds"][1] for name, times in runner.timings().items()} == costs
    assert [name for name, _ in groupby(calls)] == list(costs) * timing.TURNS


def test_working_memory_is_the_peak_less_the_results():
    def step():
        result = torch.empty(100)
        for size in (1000, 3000, 2000):
            torch.empty(size)
        return (result,)

    assert run_and_weigh(step, CPU)[1] == 3000 * 4


def test_the_floor_is_the_longer_of_arithmetic_and_traffic():
    work = routing.least_work(*select_shapes(["sabour"], on_gpu=False))[TRAINING]
    assert measure.floor(work, "float32", 1, math.inf)["seconds"] == 7 * 2 * 128 * 1152 * 10 * 8 * 16
    assert measure.floor(work, "float32", math.inf, 1)["seconds"] == 3 * 4 * 1152 * 8 * (10 * 16 + 128)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--shapes 1,2,3", "six positive sizes"),
        ("--precisions tf32", "needs a GPU"),
        ("--profile", "native kernels"),
        ("--budget 0", "must be positive"),
        ("--against nowhere", "not a checkout"),
    ],
)
def test_usage_errors(arguments, message, capsys):
    with pytest.raises(SystemExit):
        routing.main(["--device", "cpu", "--backend", "reference", *arguments.split()])
    assert message in capsys.readouterr().err
