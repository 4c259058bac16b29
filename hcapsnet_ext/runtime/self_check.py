"""Compares tiny calls with the reference, so that every kernel that a device can run has run once."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from hcapsnet_ext.runtime import plans


class Case(NamedTuple):
    """Both functions take the inputs, then the outputs' gradients. They return outputs, then gradients."""

    name: str
    tensors: Sequence[Tensor]  # float64, on the CPU
    dtypes: Sequence[torch.dtype]  # in which the kernels get them
    on_kernels: Callable[..., Sequence[Tensor]]  # without autograd, which has threads of its own
    on_reference: Callable[..., Sequence[Tensor]]


families: list[Callable[[], Iterator[Case]]] = []  # filled by ops/first_use.py

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.bfloat16: 4e-2, torch.float16: 1e-2}


def mismatch(device: torch.device) -> str:
    """Name the first call whose results are wrong; empty if none is. A failed launch raises."""
    # A new thread is free of the caller's autocast, tracers, transforms and saved-tensor hooks.
    with ThreadPoolExecutor(1) as thread, _allowing_waits() if device.type == "cuda" else nullcontext():
        return thread.submit(_first_mismatch, device).result()


def _first_mismatch(device: torch.device) -> str:
    for case in (case for family in families for case in family()):
        expected = case.on_reference(*case.tensors)
        tensors = [x.to(dtype).to(device) for x, dtype in zip(case.tensors, case.dtypes, strict=True)]
        for _ in plans.each_arithmetic():
            for result, exact in zip(case.on_kernels(*tensors), expected, strict=True):
                # An expected result of zeros gives NaN or infinity, so it never counts as agreement.
                error = float((result.cpu().double() - exact).norm() / exact.norm())
                if not error < _TOLERANCES[case.dtypes[0]]:
                    return f"{case.name} in {case.dtypes[0]} is off by {error:.2%}"
    return ""


@contextmanager
def _allowing_waits() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    if mode:
        torch.cuda.set_sync_debug_mode("default")
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)
