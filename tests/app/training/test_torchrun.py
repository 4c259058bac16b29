import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from training_support import history, tiny_request, weights

from hcapsnet.data import DataOptions
from hcapsnet.errors import UsageError
from hcapsnet.runs.folder import RunFolder
from hcapsnet.training import train
from hcapsnet.training.processes import join_processes
from hcapsnet.training.stopping import Interrupted

pytestmark = pytest.mark.slow

needs_two_gpus = pytest.mark.gpu(count=2)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=needs_two_gpus)])
def launched(request, corners, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [
        Path(__file__).parents[2] / "support" / "distributed_training.py",
        corners,
        folder,
        request.param,
    ]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stderr
    return folder


def test_two_processes_train_like_one(launched, corners, tmp_path):
    settings = {"encoder": "", "branches": "", "mixup": 0}
    alone = train(tiny_request(corners, tmp_path, settings, data_options=DataOptions(val_fraction=0.25)))
    torch.testing.assert_close(weights(launched / "shared"), weights(alone), rtol=1e-3, atol=1e-4)
    for found, expected in zip(history(launched / "shared"), history(alone), strict=True):
        assert found.pop("loss") == pytest.approx(expected.pop("loss"), rel=1e-4)
        assert found == expected
    found, expected = (RunFolder(run).read_metrics() for run in (launched / "shared", alone))
    assert (found["processes"], found["images"], found["decodings"]) == (2, 8, expected["decodings"])


def test_weights_that_the_loss_never_uses_do_not_stop_the_run(launched):
    assert "spare.weight" in weights(launched / "spare") and len(history(launched / "spare")) == 2


def test_the_processes_agree(launched):
    first, second = (torch.load(launched / f"rank{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first["model"], second["model"], rtol=0, atol=0)
    assert "already holds a run" in first["complaint"]
    assert second["complaint"] == first["complaint"]


def test_a_signal_to_one_process_stops_both_and_the_run_resumes_from_two_copies_of_the_data(
    launched, corners
):
    assert torch.load(launched / "rank0.pt")["stopped_early"]
    tolerance = 0 if launched.name.startswith("cpu") else 1e-3
    broken, unbroken = (weights(launched / name) for name in ("broken", "unbroken"))
    torch.testing.assert_close(broken, unbroken, rtol=tolerance, atol=tolerance)
    assert RunFolder(launched / "broken").read_config().data.source == str(corners)


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ("fewer", "process 1 has other images or labels"),
        ("repainted", "process 1 has other images or labels"),
        ("absent", "in process 1: .*absent is not a folder"),
        ("seed", "process 1 has another seed"),
    ],
)
def test_processes_that_differ_are_all_refused(launched, difference, message):
    first, second = (torch.load(launched / f"rank{rank}.pt")[difference] for rank in range(2))
    assert first == second and re.search(message, first)
    assert not (launched / "refused").exists()


def test_no_process_compiles_if_one_cannot(launched):
    assert RunFolder(launched / "uncompiled").read_metrics()["compiled"] is False
    torch.testing.assert_close(
        weights(launched / "uncompiled"), weights(launched / "unbroken"), rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize(
    ("error", "waits"), [(None, True), (Interrupted("", 2), True), (UsageError(), False), (KeyError(), False)]
)
def test_a_process_that_fails_alone_does_not_wait_for_the_others(monkeypatch, error, waits):
    calls = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3")
    for name in ("init_process_group", "get_rank", "destroy_process_group"):
        monkeypatch.setattr(torch.distributed, name, lambda *_, name=name: calls.append(name))
    with (
        pytest.raises(type(error)) if error else contextlib.nullcontext(),
        join_processes(torch.device("cpu")),
    ):
        if error:
            raise error
    assert ("destroy_process_group" in calls) == waits
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "3"
