"""The results as Markdown."""

import statistics
from collections.abc import Callable
from functools import partial

from harness.case import OTHER, OURS
from harness.measure import Row, ratio
from hcapsnet.formatting import table

ABSENT = "–"
KEY = (
    "Times are medians in ms, ± half the interquartile range. In brackets is the time divided by hcapsnet's. "
    "Working memory is in MB, with float32 votes tensors in brackets. Errors are relative to float64."
)


def number(value: float | None, scale: float = 1) -> str:
    """Three significant digits."""
    return ABSENT if value is None else f"{float(f'{value * scale:.3g}'):,g}"


def by_table(rows: list[Row]) -> dict[tuple[str, str, str], list[Row]]:
    """The rows of each group, precision and pass."""
    tables: dict[tuple[str, str, str], list[Row]] = {}
    for row in rows:
        tables.setdefault((row.case.group, row.precision, row.pass_name), []).append(row)
    return tables


def sections(rows: list[Row]) -> list[str]:
    """Headings, tables and paragraphs that hold all the results."""
    parts = [KEY]
    for title, chosen in by_table(rows).items():
        parts += [f"### {', '.join(title)}", *_tables(chosen)]
        parts += [_speedups(chosen, "best baseline"), _speedups(chosen, OTHER, OTHER), *map(_kernels, chosen)]
    return list(filter(None, parts))


def _tables(rows: list[Row]) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in row.contenders)
    times: dict[str, Callable[[Row], str]] = {
        "Sizes": lambda row: row.case.sizes,
        **{name: partial(_time, name, "seconds") for name in names},
        "× best baseline": lambda row: number(row.speedup()),
        "Time / floor": lambda row: number(ratio(row.seconds(OURS), row.floor.get("seconds"))),
        "Peak, GFLOP/s": lambda row: number(row.floor.get("flops"), 1e-9),
        "Time / another row's": partial(_beside, {row.case.name: row for row in rows}),
    }
    return [
        _table(rows, times),
        _table(rows, {f"{name}, without a graph": partial(_time, name, "eager_seconds") for name in names}),
        _table(rows, {f"{name}: memory, error": partial(_memory_and_error, name) for name in names}),
    ]


def _table(rows: list[Row], columns: dict[str, Callable[[Row], str]]) -> str:
    """A table without the columns that hold nothing, or no table if none is left."""
    filled = {title: cell for title, cell in columns.items() if any(cell(row) != ABSENT for row in rows)}
    lines = ([row.case.name, *(cell(row) for cell in filled.values())] for row in rows)
    return table(["Case", *filled], lines) if filled else ""


def _time(name: str, clock: str, row: Row) -> str:
    result = row.contenders.get(name, {})
    if clock not in result:
        return (clock == "seconds" and (result.get("skipped") or result.get("wrong"))) or ABSENT
    (low, median, high), ours = result[clock], row.contenders.get(OURS, {}).get(clock)
    text = f"{number(median, 1e3)} ±{(high - low) / 2 / median:.0%}"
    return f"{text} ({number(median / ours[1])}×)" if ours and name != OURS else text


def _beside(rows: dict[str, Row], row: Row) -> str:
    if not (beside := rows.get(row.case.beside)):
        return ABSENT
    ours, other = (ratio(row.seconds(name), beside.seconds(name)) for name in (OURS, OTHER))
    return f"{number(ours)} × {beside.case.name}" + (f" ({OTHER}: {number(other)})" if other else "")


def _memory_and_error(name: str, row: Row) -> str:
    if (size := row.contenders.get(name, {}).get("working_bytes")) is None:
        return ABSENT
    return f"{number(size, 1e-6)} ({number(size / 4 / row.case.votes)}), {row.contenders[name]['error']:.0e}"


def _speedups(rows: list[Row], opponent: str, *contenders: str) -> str:
    gains = {row.case.name: gain for row in rows if (gain := row.speedup(*contenders))}
    if len(gains) < 2:
        return ""
    least, median = min(gains, key=gains.__getitem__), statistics.median(gains.values())
    return (
        f"Over {len(gains)} cases, the median speed-up over the {opponent} is {number(median)}, "
        f"and the least is {number(gains[least])}, at {least}."
    )


def _kernels(row: Row) -> str:
    lines = [
        [f"`{name[:80]}`", number(seconds, 1e3), f"{seconds / sum(row.kernel_seconds.values()):.0%}"]
        for name, seconds in row.kernel_seconds.items()
    ]
    return table([f"Time in each kernel at {row.case.name}", "ms", "Share"], lines) if lines else ""
