"""The launches of a forward and a backward pass, as the tests' host shim records them."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import em
import pytest
import torch
from em_benchmark import shapes as em_shapes
from harness.case import OURS, TRAINING, make_step
from routing_benchmark.shapes import Shape
from routings import routing_case

from kernel_counts.sass import short_name

sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
import host_shim  # type: ignore[import-not-found]

GPUS: dict[str, Any] = host_shim.GPUS
PRECISIONS = ("float32", "tf32", "bf16")


@dataclass
class Launch:
    kernel: str
    blocks: int
    threads: int
    shared_bytes: int
    sectors: float  # of 32 bytes. A block counts each once for reading and once for writing
    conflicts: float  # their share of shared memory's wavefronts
    tallies: list[tuple[int, float]]

    def resident_blocks(self, gpu: str, registers: int) -> int:
        """By the rules of CUDA's occupancy calculator."""
        chip, warps = GPUS[gpu], self.threads // 32
        reserved, granule = (1024, 128) if chip.capability >= 80 else (0, 256)
        by_registers = 4 * (16384 // (32 * _round_up(registers, 8))) // warps
        by_shared = chip.shared_per_processor // max(1, _round_up(self.shared_bytes + reserved, granule))
        return min(by_registers, by_shared, chip.warps_per_processor // warps, chip.blocks_per_processor)


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def record(shape: Shape | em_shapes.Shape, gpu: str, precision: str) -> list[Launch]:
    case = routing_case("dynamic", shape) if isinstance(shape, Shape) else em.make_case("", shape)
    # EM routing's kernels are the same at each of these precisions.
    dtype = torch.bfloat16 if isinstance(shape, Shape) and precision == "bf16" else torch.float32
    step = make_step(case.forms[OURS], case.make_inputs(torch.device("cpu")).converted(dtype), TRAINING)
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    with pytest.MonkeyPatch.context() as patch:
        host_shim.use_cuda_sources(patch, gpu=gpu)
        host_shim.controls().record_launches(True)
        try:
            matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
            step()
        finally:
            matmul.fp32_precision = before
            lines = host_shim.controls().record_launches(False).splitlines()
    return [Launch(**fields | {"kernel": short_name(fields["kernel"])}) for fields in map(json.loads, lines)]
