"""A process whose first call of the kernels, after their check, is made inside a CUDA graph's capture."""

import subprocess
import sys
import warnings

import pytest
import torch
from small_models import SMALL_MODELS, assert_same, step

from hcapsnet_ext import SlowPathWarning, routing_path

pytestmark = pytest.mark.slow


def capture(work, warm_up):
    """A function that replays `work`, and returns its results."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        warm_up()
    with torch.cuda.graph(graph, stream=side):
        results = work()

    def replay():
        graph.replay()
        return results

    return replay


def compare_with_the_reference(device):
    warnings.simplefilter("error", SlowPathWarning)
    assert routing_path(device) == device
    torch.manual_seed(0)
    natives, plains = zip(*(kind.twins(torch.float32, device) for kind in SMALL_MODELS), strict=True)
    static = [model.sample() for model in natives]

    def on_the_kernels():
        return list(map(step, natives, static))

    def on_the_reference():
        return list(map(step, plains, static))

    # cuBLAS cannot start during a capture. The reference starts it, on autograd's thread too.
    replay = capture(on_the_kernels, warm_up=on_the_reference) if device == "cuda" else on_the_kernels
    for run in (replay, replay, on_the_kernels):
        for model, inputs in zip(natives, static, strict=True):
            for target, fresh in zip(inputs, model.sample(), strict=True):
                target.copy_(fresh)
        assert_same(run(), on_the_reference())


# A CPU has no graphs. Its case keeps the rest of the script working.
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_first_call_inside_a_capture(device):
    finished = subprocess.run([sys.executable, __file__, device], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


if __name__ == "__main__":
    compare_with_the_reference(sys.argv[1])
