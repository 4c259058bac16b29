import warnings

import pytest
import torch

from hcapsnet_ext import SlowPathWarning
from hcapsnet_ext.runtime import backend


@pytest.fixture(autouse=True)
def no_unexpected_slow_path(monkeypatch):
    """Else a test could pass by comparing a layer's own code with itself."""
    torch.manual_seed(0)
    monkeypatch.setattr(backend, "_already_said", set())
    with warnings.catch_warnings():
        warnings.simplefilter("error", SlowPathWarning)
        yield
