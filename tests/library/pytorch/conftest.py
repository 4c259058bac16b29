"""In these tests an unexpected SlowPathWarning is an error, and `launches` shows which kernels ran."""

import sys
import warnings

import pytest
import torch
from small_models import SMALL_MODELS

from hcapsnet_ext import SlowPathWarning
from hcapsnet_ext.runtime import backend, binary, cache, devices, operators


@pytest.fixture(autouse=True)
def fresh_start(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(backend, "_already_said", set())
    monkeypatch.setattr(cache, "entries", {})
    with warnings.catch_warnings():
        warnings.simplefilter("error", SlowPathWarning)
        yield
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


@pytest.fixture
def launches(monkeypatch):
    """A list that gains "forward", "backward" or "vote_products" at every entry into the compiled module."""
    for index in range(torch.cuda.device_count()):
        devices.unsupported_reason("cuda", index)  # the first-use check, whose launches are not the test's
    seen, run = [], binary.run

    def record(kernel, problem, *more):
        gradient = getattr(problem, "grad_v", None) or getattr(problem, "grad", None)
        seen.append(kernel if gradient is None else "backward" if gradient[0] else "forward")
        run(kernel, problem, *more)

    monkeypatch.setattr(binary, "run", record)
    return seen


@pytest.fixture(params=SMALL_MODELS, ids=lambda kind: kind.__name__)
def kind(request):
    return request.param


@pytest.fixture
def zeroed_results(monkeypatch):
    """opcheck compares every output between two runs, and nothing writes the padding in a state."""

    def zeroed(blank, like, maker=operators._maker):
        make = maker(blank, like)
        return lambda: make().zero_()

    monkeypatch.setattr(operators, "_maker", zeroed)
