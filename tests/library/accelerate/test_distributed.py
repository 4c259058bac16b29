"""Accelerated models in two processes of DistributedDataParallel. torchrun runs this file as a script."""

import copy
import os
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

from hcapsnet_ext import SlowPathWarning, accelerate


@pytest.mark.slow
def test_two_processes_get_the_plain_models_gradients():
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", __file__]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    finished = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("agrees") == 8


def compare_with_one_process(model, x):
    model, x = model.double(), x.double()
    old = copy.deepcopy(model)
    assert accelerate(model, x).replaced
    wrapped = nn.parallel.DistributedDataParallel(model)
    for _ in range(2):  # DDP notices a parameter without a gradient only in the next step.
        wrapped(x.chunk(2)[torch.distributed.get_rank()]).sin().mean().backward()
        old(x).sin().mean().backward()
    torch.testing.assert_close(*([each.grad for each in run.parameters()] for run in (model, old)))
    print("agrees", flush=True)


if __name__ == "__main__":
    from plain_layers import Plain
    from test_inverted import Capsules
    from test_parts import WithFunction, WithMethod, signals

    warnings.simplefilter("error", SlowPathWarning)
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    compare_with_one_process(Plain(), torch.randn(4, 7, 4))
    compare_with_one_process(WithFunction(), signals(4))
    compare_with_one_process(WithMethod(), signals(4))
    compare_with_one_process(Capsules(), torch.randn(4, 7, 4))
    torch.distributed.destroy_process_group()
