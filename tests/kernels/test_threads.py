"""The CPU kernels run on torch's own threads, whichever compiler built them."""

import subprocess
import sys

import pytest

SCRIPT = """
import os, torch, hcapsnet_ext

u, weight = torch.randn(64, 64, 8), torch.randn(64, 4, 16, 8)

def route():
    hcapsnet_ext.dynamic_routing(u, weight, backend="native")

def threads_after(action):
    action()
    return set(os.listdir("/proc/self/task"))

alone = threads_after(lambda: torch.set_num_threads(3))
team = threads_after(route)
assert len(team - alone) == 2, "the kernels started no team"
assert threads_after(torch.empty(2**20).zero_().sin) == team, "torch started a second team"
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_kernels_and_torch_share_one_team():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
