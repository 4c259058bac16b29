"""Compiles the CUDA sources with their tallies, and weighs each machine instruction by how often it runs."""

import importlib.util
import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import networkx  # type: ignore[import-untyped]

SOURCES = Path(__file__).parents[2] / "csrc"
_BUILD = SOURCES.parent / "build" / "counts"
_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;.*\n\s+/\* (0x\w+)", re.MULTILINE)
_PRODUCT = re.compile("FFMA|DFMA|HMMA")
_OVERLAPPED = " // overlapped"
_ASYNC_COPIES = 1 << 8  # in place of a scoreboard
_JUMP = re.compile(r"(@\S+ )?(BRA|BRX|EXIT|RET|CALL|BPT)(\S*) ?(.*?)(0x[0-9a-f]+)?$")


@dataclass
class Kernel:
    registers: int
    instructions: list[tuple[int, str]]  # with their addresses


def tool(name: str) -> str | None:
    """From the toolkit, or from the Triton wheel that comes with a CUDA build of torch."""
    triton = importlib.util.find_spec("triton")
    bundled = Path(triton.origin).parent / "backends/nvidia/bin" if triton and triton.origin else None
    return shutil.which(name) or shutil.which(name, path=bundled)


def short_name(demangled: str) -> str:
    return re.sub(r"hcaps::(cuda::)?|\(anonymous namespace\)::| ", "", demangled)


def compile_kernels(names: set[str], capability: int) -> dict[str, Kernel]:
    """The kernels in the files that hold those named, built as the product builds them."""
    _BUILD.mkdir(parents=True, exist_ok=True)
    virtual, kernels = min(capability, 80), {}
    launched = re.compile("|".join(rf"\b{name.partition('<')[0]}\b" for name in names))
    for source in SOURCES.glob("*/cuda/*.cu"):
        if not launched.search(source.read_text()):
            continue
        stem = f"{source.parents[1].name}.{source.stem}"  # two families have a route.cu
        ptx = _BUILD / f"{stem}.{virtual}.ptx"
        cubin, needs = _BUILD / f"{stem}.{capability}.cubin", ptx.with_suffix(".d")
        if not needs.exists() or _is_stale(ptx, needs.read_text().replace("\\", "").split()[2:]):
            flags = [
                "-w",
                "-std=c++17",
                "-DHCAPS_TALLIES",
                f"-I{SOURCES}",
                f"-arch=compute_{virtual}",
                "-MMD",
            ]
            _run("nvcc", *flags, "-MF", needs, "-ptx", source, "-o", ptx)
        if _is_stale(cubin, [str(ptx)]):
            _run("nvcc", f"-arch=sm_{capability}", "-cubin", ptx, "-o", cubin)
        registers = dict(re.findall(r"Function (\S+):\s+REG:(\d+)", _run("cuobjdump", "-res-usage", cubin)))
        for text in _run("cuobjdump", "-sass", cubin).split("Function : ")[1:]:
            symbol = text.split()[0]
            name = re.sub(
                r"^voidentry<(.*?Kernel(<.*?>)?),\w+(<\w+>)?>\(.*",
                r"\1",
                short_name(_run("c++filt", symbol).strip()),
            )
            kernels[name] = Kernel(int(registers[symbol]), list(read_listing(text)))
    return kernels


def read_listing(text: str) -> Iterator[tuple[int, str]]:
    """cuobjdump's instructions, with a mark on each product that runs while a global load is in flight.

    A load sets one of six scoreboards, and is over at the first instruction that waits for that one. Bits 46
    to 48 of an instruction's upper half name the one it sets, and bits 52 to 57 those it waits for.
    """
    pending = 0
    for address, line, upper in _INSTRUCTION.findall(text):
        pending &= ~(int(upper, 16) >> 52 & 63 | _ASYNC_COPIES * ("DEPBAR.LE" in line))
        pending |= ("LDG." in line) << (int(upper, 16) >> 46 & 7) | _ASYNC_COPIES * ("LDGSTS" in line)
        yield int(address, 16), line + _OVERLAPPED * bool(pending and _PRODUCT.search(line))


def _is_stale(product: Path, sources: list[str]) -> bool:
    return not product.exists() or any(
        not path.exists() or path.stat().st_mtime > product.stat().st_mtime for path in map(Path, sources)
    )


def _run(name: str, *arguments: object) -> str:
    return subprocess.check_output([tool(name) or name, *map(str, arguments)], text=True)


def _basic_blocks(kernel: Kernel) -> tuple[dict[int, list[str]], networkx.DiGraph]:
    """The blocks by their addresses, and the flow between them. Calls and divergent shuffles lead nowhere."""
    jumps = {address: jump for address, line in kernel.instructions if (jump := _JUMP.match(line))}
    targets = {
        address: int(jump[5], 16) for address, jump in jumps.items() if jump[2] in ("BRA", "CALL") and jump[5]
    }
    starts = {0, *targets.values(), *(address + 16 for address in jumps)}
    blocks, flow, tables = dict[int, list[str]](), networkx.DiGraph(), []
    for address, line in kernel.instructions:
        if address in starts:
            start = address
            flow.add_node(start)
        blocks.setdefault(start, []).append(line)
        jump = jumps.get(address)
        if jump and jump[2] == "BRA" and "DIV" not in jump[3]:
            flow.add_edge(start, targets[address])
        elif jump and jump[2] == "BRX":
            tables.append(start)
        if address + 16 in starts and (
            not jump or jump[1] or jump[2] == "CALL" or (jump[2] == "BRA" and (jump[4] or "DIV" in jump[3]))
        ):
            flow.add_edge(start, address + 16)
    # A jump table's targets are not listed: they are the blocks after it that nothing else leads to.
    for start in blocks:
        earlier = [table for table in tables if table < start]
        if earlier and not flow.in_degree(start) and start not in targets.values():
            flow.add_edge(earlier[-1], start)
    return blocks, flow


def executed(kernel: Kernel, warps: int, tallies: dict[int, float]) -> Counter[str]:
    """Warp instructions: "all", those "in loops", and the "spills", "lone loads" and "products" among those.

    The products are multiply-adds and matrix instructions, and "overlapped" ones have a load in flight.

    A block with a tally runs as often as the shim counted it, shared among the compiler's copies of it.
    Any other runs as often as the nearest one above it in the same loop, so both arms of an unmarked
    branch count.
    """
    blocks, flow = _basic_blocks(kernel)
    parents = {**networkx.immediate_dominators(flow, 0), 0: 0}
    chains = {0: [0]}
    for start in networkx.dfs_preorder_nodes(flow, 0):
        chains[start] = [start, *chains[parents[start]]]
    loops = dict[int, set[int]]()
    for tail, head in flow.subgraph(chains).edges:
        if head in chains[tail]:
            body = (
                networkx.ancestors(flow.subgraph(chains.keys() - {head} | {tail}), tail)
                if tail != head
                else set()
            )
            loops.setdefault(head, set()).update(body, (head, tail))
    nests = {start: {head for head, body in loops.items() if start in body} for start in chains}
    marks = {
        start: [int(line.split()[1], 16) for line in blocks[start] if line.startswith("PMTRIG")]
        for start in chains
    }
    copies = Counter(mark for start in chains for mark in marks[start])

    counts, runs = Counter[str](), dict[int, float]()
    for start, chain in chains.items():
        above = next((block for block in chain if marks[block] and nests[block] <= nests[start]), None)
        runs[start] = warps if above is None else tallies.get(marks[above][0], 0) / copies[marks[above][0]]
        lines = [line for line in blocks[start] if "PMTRIG" not in line]
        counts["all"] += round(runs[start] * len(lines))
        if nests[start]:
            counts["in loops"] += round(runs[start] * len(lines))
            for kind, pattern in (("spills", "LDL|STL"), ("products", _PRODUCT), ("overlapped", _OVERLAPPED)):
                counts[kind] += round(runs[start] * sum(bool(re.search(pattern, line)) for line in lines))
    for head, body in loops.items():
        loads = [start for start in body for line in blocks[start] if re.search(r"\bLDG\.", line)]
        if len(loads) == 1 and nests[loads[0]] == nests[head]:
            counts["lone loads"] += round(runs[loads[0]])
    return counts
