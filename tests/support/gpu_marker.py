"""Skips a test marked `gpu`, with the reason, where the CUDA kernels cannot run."""

import pytest
import torch

from hcapsnet_ext.runtime.devices import loading_failure


def reason_to_skip(count=1, gigabytes=0):
    if not torch.cuda.is_available():
        return "torch sees no GPU"
    if torch.cuda.device_count() < count:
        return f"needs {count} GPUs"
    if torch.cuda.get_device_properties(0).total_memory < gigabytes * 1e9:
        return f"needs a GPU with {gigabytes} GB"
    # Not the check of their results: kernels that are wrong must fail the tests.
    return next(filter(None, (loading_failure(index)[0] for index in range(count))), "")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for marker in item.iter_markers("gpu"):
        if reason := reason_to_skip(**marker.kwargs):
            pytest.skip(reason)
