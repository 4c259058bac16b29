"""`--set head=linear`, from the request to a finished run."""

import pytest

import hcapsnet
from hcapsnet.errors import UsageError
from hcapsnet.training import TrainConfig, train


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [None, "quick"])
def test_a_linear_head_needs_no_other_setting(corners, tmp_path, recipe):
    settings = {"head": "linear", "epochs": 1, "width": 0.25}
    run = train(TrainConfig(corners, recipe=recipe, settings=settings, out=tmp_path, quiet=True))
    architecture = hcapsnet.load(run).model.architecture
    assert (architecture.head, architecture.reconstruction_weight) == ("linear", 0)


def test_asking_for_a_decoder_too_is_an_error(corners, tmp_path):
    settings = {"head": "linear", "reconstruction_weight": 0.1}
    with pytest.raises(UsageError, match="reconstruction_weight must be 0"):
        train(TrainConfig(corners, settings=settings, out=tmp_path, quiet=True))
