"""DistributedDataParallel over gloo, and a fork after the kernels' threads have started."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork, and a loopback interface named lo")
def test_distributed_training_and_fork(tmp_path):
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("several_processes.py"), tmp_path],
        # With a GPU in sight, a backward pass starts autograd's threads, which a forked child may not use.
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
