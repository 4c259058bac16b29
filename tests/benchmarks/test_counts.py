"""The benchmark of counts, against numbers that can be worked out by hand."""

import pytest
from em_benchmark.shapes import Shape
from kernel_counts import sass
from kernel_counts.launches import Launch, record
from routing_benchmark.shapes import select_shapes

pytestmark = pytest.mark.slow

LISTING = """
    S2R R0, SR_TID.X
    PMTRIG 0x1
    LDG.E R1, [R2.64]
    @P0 BRA 0x60
    PMTRIG 0x2
    STL [R1], R3
    FADD R3, R3, R1
    @P1 BRA 0x10
    EXIT
"""


def test_instructions_are_weighed_by_their_tallies():
    lines = [line.strip() for line in LISTING.strip().splitlines()]
    kernel = sass.Kernel(8, [(16 * at, line) for at, line in enumerate(lines)])
    counts = sass.executed(kernel, warps=2, tallies={1: 100, 2: 10})
    assert +counts == {"all": 414, "in loops": 410, "spills": 10, "lone loads": 100}


def test_a_load_is_in_flight_until_something_waits_for_its_scoreboard():
    def listed(line, sets=7, waits=()):
        upper = sets << 46 | sum(1 << 52 + number for number in waits)
        return f"  /*0000*/  {line} ;  /* 0x0 */\n  /* {upper:#018x} */\n"

    program = [
        listed("FFMA R0"),
        listed("LDG.E R1", sets=5),
        listed("FFMA R2", waits=[1]),
        listed("FFMA R3", waits=[5]),
        listed("LDGSTS.E [R4]"),
        listed("HMMA R5", waits=[0, 5]),
        listed("DEPBAR.LE SB0, 0x0"),
        listed("HMMA R6"),
    ]
    marked = [line.split()[1] for _, line in sass.read_listing("".join(program)) if "overlapped" in line]
    assert marked == ["R2", "R5"]


@pytest.mark.parametrize(
    ("gpu", "registers", "shared_bytes", "blocks"),
    [("RTX 4090", 128, 53_632, 1), ("RTX 4090", 128, 49_408, 2), ("H100", 129, 0, 1), ("T4", 32, 0, 4)],
)
def test_occupancy(gpu, registers, shared_bytes, blocks):
    assert Launch("", 1, 256, shared_bytes, 0, 0, []).resident_blocks(gpu, registers) == blocks


def test_the_traffic_of_a_transform():
    (shape,) = select_shapes(["64,400,8,3,16,1"], on_gpu=True)
    transform = record(shape, "H100", "tf32")[0]
    assert transform.kernel.startswith("TransformKernel<Tf32<false>")
    # Each of two tiles reads the weights, and each block writes its own partial sums.
    numbers = 2 * 400 * 3 * 16 * 8 + 64 * 400 * 8 + transform.blocks * 32 * 3 * 16
    assert transform.sectors * 32 == 4 * numbers
    assert transform.conflicts == 0


def test_em_routing_is_recorded_forward_and_backward():
    tallied = [each.kernel for each in record(Shape(1, 3, 2, 1, 2, 2), "T4", "float32") if each.tallies]
    assert all(name.startswith("Em") for name in tallied)
    assert sum(name.startswith("EmQuadratic") for name in tallied) == 3  # the logits, then ∂w twice
    assert sum(name.startswith("EmGradients") for name in tallied) == 1


needs_nvcc = pytest.mark.skipif(
    not all(map(sass.tool, ["nvcc", "cuobjdump", "c++filt"])), reason="needs nvcc and cuobjdump"
)


@needs_nvcc
def test_a_t4_loads_its_next_weights_during_the_fused_sweeps_arithmetic():
    (shape,) = select_shapes(["32,64,8,10,16,2"], on_gpu=True)
    each = next(each for each in record(shape, "T4", "float32") if each.kernel.startswith("Fused"))
    kernel = sass.compile_kernels({each.kernel}, 75)[each.kernel]
    counts = sass.executed(kernel, each.blocks * each.threads // 32, dict(each.tallies))
    assert counts["overlapped"] >= 128 * 64 * 10  # the multiply-adds of the votes
    assert each.resident_blocks("T4", kernel.registers) == 2


@needs_nvcc
def test_the_fused_sweep_is_lean_and_keeps_its_occupancy():
    (shape,) = select_shapes(["32,64,8,10,16,2"], on_gpu=True)
    launches = [each for each in record(shape, "RTX 4090", "tf32") if each.kernel.startswith("Fused")]
    kernel = sass.compile_kernels({launches[0].kernel}, 89)[launches[0].kernel]
    assert len(launches) == 2
    for each in launches:
        counts = sass.executed(kernel, each.blocks * each.threads // 32, dict(each.tallies))
        # For each (input, output) pair, the agreement and the transform alone take 32 multiply-adds.
        assert 32 < counts["in loops"] / (64 * 10) < 160
        assert each.resident_blocks("RTX 4090", kernel.registers) >= 2
