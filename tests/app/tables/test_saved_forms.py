"""Random hierarchies, saved in the forms that people use, come back as they were or are refused."""

import csv
import io
import random

import openpyxl
import pytest

from hcapsnet.errors import UsageError
from hcapsnet.hierarchy import Hierarchy

pytestmark = pytest.mark.filterwarnings("ignore:saved")

WORDS = [
    "oak",
    "Käfer",
    "piña",
    "red fox",
    "it’s",
    "Pica, juvenile",
    'the "old" one',
    "a;b",
    "=x",
    "2024",
    "Total",
]
RANKS = ["Kingdom", "Order", "Family", "Genus"]


def random_paths(rng):
    """A tree of two to four levels, whose branches may end early, with no name twice."""
    depth, ragged = rng.randint(2, 4), rng.random() < 0.4
    names = (f"{rng.choice(WORDS)} {chr(97 + n // 26)}{chr(97 + n % 26)}" for n in range(26 * 26))

    def below(path, is_first):
        if len(path) == depth or (path and ragged and not is_first and rng.random() < 0.3):
            return [path]
        children = range(rng.randint(2 if is_first else 1, 3))
        return [leaf for n in children for leaf in below((*path, next(names)), is_first and not n)]

    return below((), True)


def columns(paths):
    depth = len(paths[0])
    return [RANKS[:depth], *([*path, *[""] * (depth - len(path))] for path in paths)]


def finest_first(paths):
    return [row[::-1] for row in columns(paths)]


def merged(paths):
    header, *rows = columns(paths)
    pairs = zip(rows, [[None] * len(header), *rows], strict=False)
    return [
        header,
        *(["" if cell == above else cell for cell, above in zip(*pair, strict=True)] for pair in pairs),
    ]


def with_ids(paths):
    header, *rows = columns(paths)
    tops = list(dict.fromkeys(row[0] for row in rows))
    return [["kingdom_id", *header, "notes"], *([tops.index(row[0]), *row, "seen"] for row in rows)]


def edges(paths):
    pairs = (pair for path in paths for pair in zip(("", *path), path, strict=False))
    return [["parent", "child"], *map(list, dict.fromkeys(pairs))]


def numbered_edges(paths):
    pairs = edges(paths)[1:]
    ids = {"": "", **{child: number for number, (_, child) in enumerate(pairs, 1)}}
    return [["id", "name", "parent_id"], *([ids[child], child, ids[parent]] for parent, child in pairs)]


def lineages(separator):
    return lambda paths: [["lineage"], *([separator.join(path)] for path in paths)]


# Each form, and the options that its refusal may ask for.
FORMS = {
    "columns": (columns, None),
    "ids": (with_ids, None),
    "edges": (edges, None),
    "numbered edges": (numbered_edges, None),
    "arrows": (lineages(" > "), None),
    "slashes": (lineages("/"), lambda depth: {"lineage_separator": "/"}),
    "finest first": (finest_first, lambda depth: {"levels": RANKS[:depth]}),
    "merged": (merged, lambda depth: {"empty_cells": "above"}),
}


def decorated(rows, rng):
    header, *body = rows
    header = [rng.choice([str, str.upper, str.lower])(name) for name in header]
    if rng.random() < 0.2:
        header = [f"{name}:" for name in header]
    above = [[], [["My taxonomy"]], [["Taxonomy", "v2"], []], [["Exported:", "2024-05-01"]]]
    below = [[], [["Total", len(body)]], [[], ["# end"]]]
    if len(header) == 1:
        above, below = above[:2], below[:1]
    for _ in range(rng.randint(0, 2)):
        body.insert(rng.randrange(len(body)), [])
    return [*rng.choice(above), header, *body, *rng.choice(below)]


def saved(rows, folder, rng):
    if rng.random() < 0.1:
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        for cell in (cell for row in book.active for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
        book.save(folder / "saved.xlsx")
        return folder / "saved.xlsx", None
    text = io.StringIO()
    delimiter = rng.choice(",;\t")
    quoting, ending = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), rng.choice(["\n", "\r\n", "\r"])
    if max(map(len, rows)) == 1:
        quoting = csv.QUOTE_ALL  # or nothing would tell a comma or semicolon in a name from a separator
    csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=ending).writerows(rows)
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    (folder / "saved.csv").write_bytes(text.getvalue().encode(encoding))
    return folder / "saved.csv", encoding


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_the_same_tree_or_a_refusal_whose_option_gives_it(tmp_path, form):
    to_rows, settle = FORMS[form]
    for seed in range(40):
        rng = random.Random(f"{form} {seed}")
        paths = random_paths(rng)
        file, encoding = saved(decorated(to_rows(paths), rng), tmp_path, rng)
        # These names mix three languages, which no detector could place in one code page.
        given = {"encoding": encoding} if encoding == "cp1252" else {}
        try:
            found = Hierarchy.from_csv(file, **given)
        except UsageError as refusal:
            assert settle, f"seed {seed}: {refusal}"
            options = settle(len(paths[0]))
            assert all(f"--{name.replace('_', '-')}" in str(refusal) for name in options), f"seed {seed}"
            found = Hierarchy.from_csv(file, **given, **options)
        assert found.name_rows() == paths, f"seed {seed}"
