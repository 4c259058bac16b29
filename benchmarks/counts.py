"""Counts what the CUDA kernels do, forward + backward. It needs nvcc and a checkout, and no GPU."""

import argparse
from collections import Counter

from em_benchmark.shapes import SHAPES as EM_SHAPES
from kernel_counts import sass
from kernel_counts.launches import GPUS, PRECISIONS, Launch, record
from routing_benchmark.shapes import select_shapes

from hcapsnet.formatting import table

SHAPES = ["fmnist-fine", "cifar100-fine", "sabour", "wide", "convolutional", "recommender", *EM_SHAPES]
HEAVY = 0.05  # a kernel's share of the loops' instructions


def describe(launches: list[Launch], gpu: str, kernels: dict[str, sass.Kernel]) -> dict[str, object]:
    """One row for those launches. Occupancy and conflicts are the worst of the heavy ones."""
    counts = [
        sass.executed(kernels[each.kernel], each.blocks * each.threads // 32, dict(each.tallies))
        for each in launches
    ]
    total, by_kernel = sum(counts, Counter[str]()), Counter[str]()
    for each, count in zip(launches, counts, strict=True):
        by_kernel[each.kernel] += count["in loops"]
    heavy = [each for each in launches if by_kernel[each.kernel] >= HEAVY * total["in loops"]]
    resident = [(each, each.resident_blocks(gpu, kernels[each.kernel].registers)) for each in heavy]
    waves = sorted(each.blocks / blocks / GPUS[gpu].processors for each, blocks in resident)
    return {
        "Launches": len(launches),
        "In loops, M": total["in loops"] / 1e6,
        "All, M": total["all"] / 1e6,
        "Spills": total["spills"],
        "Lone loads": total["lone loads"],
        "Overlapped, %": 100 * total["overlapped"] / max(total["products"], 1),
        "Registers": max(kernels[each.kernel].registers for each in heavy),
        "Resident warps": min(blocks * each.threads // 32 for each, blocks in resident),
        "Waves": " to ".join(dict.fromkeys(f"{count:.1f}" for count in (waves[0], waves[-1]))),
        "Traffic, MB": sum(each.sectors for each in launches) * 32 / 1e6,
        "Conflicts, %": 100 * max(each.conflicts for each in heavy),
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, help="as in routing.py, or the names in em.py")
    parser.add_argument("--gpus", nargs="+", choices=GPUS, default=list(GPUS))
    parser.add_argument("--precision", choices=PRECISIONS, default="tf32")
    parser.add_argument("--kernels", action="store_true", help="also a row for each kernel")
    options = parser.parse_args(arguments)
    if missing := [name for name in ("nvcc", "cuobjdump", "c++filt") if not sass.tool(name)]:
        parser.error(f"{' and '.join(missing)} must be on PATH")
    try:
        dynamic = select_shapes([name for name in options.shapes if name not in EM_SHAPES], on_gpu=True)
    except ValueError as error:
        parser.error(str(error))

    rows = []
    for gpu in options.gpus:
        recorded = {shape.name: record(shape, gpu, options.precision) for shape in dynamic}
        recorded |= {
            name: record(EM_SHAPES[name], gpu, options.precision)
            for name in options.shapes
            if name in EM_SHAPES
        }
        names = {each.kernel for launches in recorded.values() for each in launches}
        kernels = sass.compile_kernels(names, GPUS[gpu].capability)
        for shape, launches in recorded.items():
            rows.append({"GPU": gpu, "Shape": shape, **describe(launches, gpu, kernels)})
            for name in dict.fromkeys(each.kernel for each in launches if options.kernels):
                own = [each for each in launches if each.kernel == name]
                rows.append({"GPU": "", "Shape": f"`{name}`", **describe(own, gpu, kernels)})
    cells = (
        [f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in row.values()] for row in rows
    )
    print(table(list(rows[0]), cells))


if __name__ == "__main__":
    main()
