"""A model that copies from the host, which a CUDA graph cannot capture, trains without a graph."""

import contextlib
import os
import subprocess
import sys

import pytest
import torch
from training_support import tiny_trainer

from hcapsnet.training import capture

pytestmark = pytest.mark.slow


def train_with_and_without_a_graph(data, device):
    losses = []
    for cuda_graph in (False, True):
        trainer = tiny_trainer(data, None, {"precision": "float32", "cuda_graph": cuda_graph}, device)
        trainer.step.captured = cuda_graph
        trainer.model.encoder.append(torch.nn.Dropout(0.3))
        trainer.model.encoder.register_forward_hook(lambda _, __, out: out * torch.ones(1).to(out.device))
        list(trainer.fit())
        losses.append([record["loss"] for record in trainer.progress.history])
        assert not trainer.step.captured
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)


@pytest.mark.gpu
def test_the_rehearsal_finds_the_copy(corners, caplog):
    train_with_and_without_a_graph(corners, "cuda:0")
    assert sum("cuda_graph=false" in text for text in caplog.messages) == 1


# After a broken capture, the allocator of some torch releases believes that it is still capturing, so this
# has a process of its own. The CPU's case, whose capture fails for want of a GPU, keeps the script working.
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_training_goes_on_after_a_broken_capture(corners, device):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, __file__, corners, device]
    finished = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert finished.returncode == 0, finished.stderr
    assert finished.stderr.count("cuda_graph=false") == 1


if __name__ == "__main__":
    capture.without_waiting = contextlib.nullcontext
    train_with_and_without_a_graph(*sys.argv[1:])
