"""Timing the plans and remembering the winner: under the host shim with a made-up clock, and on a GPU."""

import json
from types import SimpleNamespace

import host_shim
import pytest
import torch
from routing_cases import Case, assert_accurate

from hcapsnet_ext.runtime import plans, self_check

pytestmark = pytest.mark.slow

CASE = Case((5, 6, 8, 3, 16), 2)
DEFAULT, FASTEST = "3xtf32-fused", "float32"


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(plans, "_winners", {})
    return tmp_path / "hcapsnet" / "plans"


@pytest.fixture
def gpu(monkeypatch, cache):
    gpu = SimpleNamespace(name="H100", is_capturing=False, timed=[], fastest=0.5, broken=None, error=None)
    gpu.spoil = lambda results: None  # changes what the fastest plan wrote

    def seconds(launch, number):
        (name,) = (name for name in launch.plans if launch.plans[name] == number)
        gpu.timed.append(name)
        if gpu.error:
            raise gpu.error
        if name != gpu.broken:
            launch.run(number)
        if name == FASTEST:
            gpu.spoil(launch.results)
        return gpu.fastest if name == FASTEST else 1.0

    host_shim.use_cuda_sources(monkeypatch)
    monkeypatch.setattr(plans, "_seconds", seconds)
    monkeypatch.setattr(plans, "_gpu_name", lambda _: gpu.name)
    monkeypatch.setattr(plans, "_is_capturing", lambda _: gpu.is_capturing)
    return gpu


def plan_that_runs():
    """Told by the bits of its results."""
    tensors = CASE.tensors(torch.float32)
    results = CASE.run(tensors)
    for name in (DEFAULT, FASTEST):
        with plans.forced(name):
            if all(map(torch.equal, results.values(), CASE.run(tensors).values())):
                return name


def test_the_fastest_runs_and_is_remembered(gpu, cache):
    with plans.tuning():
        assert plan_that_runs() == FASTEST
        assert len(gpu.timed) == 2 * len(set(gpu.timed)) == 16
        assert [json.loads(file.read_text())["winner"] for file in cache.iterdir()] == [FASTEST] * 2
        plans._winners.clear()  # as in a new process
        assert plan_that_runs() == FASTEST and len(gpu.timed) == 16
        gpu.name = "A100"
        assert plan_that_runs() == FASTEST and len(gpu.timed) == 32
    assert plan_that_runs() == DEFAULT


def test_a_narrow_lead_is_not_enough(gpu):
    gpu.fastest = 0.99
    with plans.tuning():
        assert plan_that_runs() == DEFAULT and gpu.timed


def test_a_capture_uses_winners_and_times_nothing(gpu):
    with plans.tuning():
        gpu.is_capturing = True
        assert plan_that_runs() == DEFAULT and not gpu.timed
        gpu.is_capturing = False
        plan_that_runs()
        gpu.is_capturing = True
        assert plan_that_runs() == FASTEST


def test_deterministic_mode_ignores_winners(gpu, request):
    with plans.tuning():
        assert plan_that_runs() == FASTEST
        request.getfixturevalue("poisoned_memory")
        assert plan_that_runs() == DEFAULT


def test_a_plan_with_wrong_results_cannot_win(gpu):
    gpu.broken = FASTEST
    with plans.tuning(), pytest.warns(match=f"plan {FASTEST} is left out"):
        assert plan_that_runs() == DEFAULT


def backward_winners(cache):
    entries = [json.loads(file.read_text()) for file in cache.iterdir()]
    return [entry["winner"] for entry in entries if "grad_u" in entry["problem"]]


def multiply_gradients(results):
    if len(results) == 2:  # the forward pass has one result
        for result in results:
            result *= -5


def test_a_plan_with_wrong_gradients_cannot_win(gpu, cache):
    gpu.spoil = multiply_gradients
    with plans.tuning(), pytest.warns(match=f"plan {FASTEST} is left out"):
        CASE.run(CASE.tensors(torch.float32))
    assert backward_winners(cache) == [DEFAULT]


def test_wrong_gradients_do_not_hide_behind_zeros(gpu, cache):
    gpu.spoil = multiply_gradients
    tensors = CASE.tensors(torch.float32)
    with plans.tuning():
        CASE.run({**tensors, "grad_v": torch.zeros_like(tensors["grad_v"])})
        timed = len(gpu.timed)
        CASE.run(tensors)
    assert backward_winners(cache) == []
    assert list(plans._winners.values()) == [FASTEST, DEFAULT]
    assert len(gpu.timed) == timed  # timing again would wait for the GPU


@pytest.mark.parametrize("useless", [0.0, torch.nan, torch.inf])
@pytest.mark.parametrize("position", [0, 1])
def test_one_result_that_cannot_be_compared_keeps_the_default(gpu, cache, useless, position):
    results = [torch.empty(3), torch.empty(3)]

    def run(number):
        results[position].fill_(useless)
        results[1 - position].fill_(1)

    with plans.tuning():
        assert plans.choose(plans.Pass({DEFAULT: 1, FASTEST: 2}, "a pass", run, results)) == 1
    assert gpu.timed == [DEFAULT] and not cache.exists()


def test_without_memory_to_time_the_default_runs(gpu, cache):
    gpu.error = torch.OutOfMemoryError()
    with plans.tuning():
        assert plan_that_runs() == plan_that_runs() == DEFAULT
    assert len(gpu.timed) == 2 and not cache.exists()


@pytest.mark.parametrize("text", ["", "[]", '{"winner": ["gone"]}'])
def test_a_damaged_entry_is_replaced(gpu, cache, text):
    with plans.tuning():
        plan_that_runs()
        plans._winners.clear()
        for file in cache.iterdir():
            file.write_text(text)
        assert plan_that_runs() == FASTEST and len(gpu.timed) == 32


def test_a_cache_that_cannot_be_written(gpu, cache):
    cache.parent.write_text("")
    with plans.tuning(), pytest.warns(match="cannot be remembered"):
        assert plan_that_runs() == FASTEST


def test_the_first_use_check_takes_the_default_plans(gpu):
    with plans.tuning(), plans.forced("spread"):
        assert self_check.mismatch(torch.device("cpu")) == ""
    assert not gpu.timed


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:hcapsnet")
def test_on_a_gpu(cache):
    case = Case((64, 256, 8, 10, 16))
    with plans.tuning():
        assert_accurate(case.run, case.tensors(torch.float32, "cuda"))
    entries = [json.loads(file.read_text()) for file in cache.iterdir()]
    assert len(entries) == 2
    assert all(len(entry["seconds"]) >= 4 and min(entry["seconds"].values()) > 0 for entry in entries)
