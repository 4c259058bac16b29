"""An accelerated layer that version 0.2.0 pickled must open in every later version. Never save it again."""

import contextlib
import sys
from pathlib import Path

import pytest
import torch
from stored_layer import StoredCapsules

from hcapsnet_ext import SlowPathWarning


@pytest.mark.parametrize("training", [True, False])
def test_it_opens_and_runs_on_the_kernels(training):
    stored = torch.load(Path(__file__).with_name("stored-by-0.2.0.pt"), weights_only=False)
    layer, x, mask = stored["layer"].train(training), stored["x"], stored["mask"]
    # Under another Python the layer cannot tell whether its code was edited, so it runs that code.
    is_same_python = sys.version_info[:2] == (3, 11)
    expected = contextlib.nullcontext() if is_same_python else pytest.warns(SlowPathWarning, match="Python")
    with expected, torch.profiler.profile() as profile:
        results = layer(x, mask)
    assert any("hcapsnet" in event.name for event in profile.events()) == is_same_python
    assert isinstance(layer, StoredCapsules)
    torch.testing.assert_close(results, stored["results"][training])
