"""Label hierarchies: trees and DAGs of any depth, whose branches may end early."""

from __future__ import annotations

import copy
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hcapsnet.errors import UsageError
from hcapsnet.formatting import some_of
from hcapsnet.tables.names import clean_name
from hcapsnet.tables.options import REPEATED_NAMES, TableOptions

if TYPE_CHECKING:
    import torch

MISSING = -1

Node = tuple[int, int]  # level, class index


class Hierarchy:
    """Classes on levels from the coarsest to the finest, and the paths that join them.

    Build one with `from_csv` or `from_rows`.

    Attributes:
        level_names: one name for each level.
        classes: each level's class names. Two classes of one name are told apart by their parents,
            as in `animal/other` and `plant/other`.
        sizes: each level's number of classes.
        paths: every path from the top to a leaf, as class indices; -1 past the end of a short branch.
    """

    def __init__(
        self, level_names: Sequence[str], names: Sequence[Sequence[str]], paths: Iterable[Sequence[int]]
    ) -> None:
        self.level_names = tuple(level_names)
        self.paths = tuple(tuple(path) for path in paths)
        self.sizes = tuple(len(level) for level in names)
        self._names = tuple(tuple(level) for level in names)
        self._parents: dict[Node, set[int]] = defaultdict(set)
        self._first_path: dict[Node, tuple[int, ...]] = {}
        for path in self.paths:
            for level, index in enumerate(_trimmed(path)):
                self._first_path.setdefault((level, index), path)
                if level:
                    self._parents[level, index].add(path[level - 1])
        self.classes = self._unique_names()
        self._by_name: dict[tuple[int, str], list[int]] = defaultdict(list)
        for level, index in sorted(self._first_path):
            for name in {self._names[level][index], self.classes[level][index]}:
                self._by_name[level, name].append(index)
        self._ancestor_tables: dict[torch.device, list[list[torch.Tensor]]] = {}

    @classmethod
    def from_csv(
        cls,
        path: str | os.PathLike[str],
        *,
        repeated_names: str | None = None,
        levels: Sequence[str] | None = None,
        **options: Any,
    ) -> Hierarchy:
        """Read a text file or a workbook with a column for each level and a row for each path.

        Where the file leaves a doubt, this warns or refuses.

        Args:
            repeated_names: what one name under two parents means: "shared" (one class, so a DAG) or
                "distinct" (two classes). Without it such a file is refused.
            levels: the columns to use, coarsest first; by default all but notes, ids and the like.
            options: the other fields of `TableOptions`, such as `encoding` or `empty_cells`.
        """
        from hcapsnet.tables.paths import read_paths

        table = read_paths(Path(path), TableOptions(levels=levels, repeated_names=repeated_names, **options))
        for note in table.notes:
            warnings.warn(note, stacklevel=2)
        rows = [row.cells for row in table.rows]
        return cls.from_rows(table.level_names(), rows, repeated_names=repeated_names or "distinct")

    @classmethod
    def from_rows(
        cls, level_names: Sequence[str], rows: Iterable[Sequence[str]], *, repeated_names: str = "distinct"
    ) -> Hierarchy:
        """Build from paths of class names. Classes are numbered in order of first appearance."""
        if repeated_names not in REPEATED_NAMES:
            raise UsageError(f"repeated_names must be 'shared' or 'distinct', not {repeated_names!r}")
        indices: list[dict[tuple[str, ...], int]] = [{} for _ in level_names]
        paths = []
        for row in rows:
            names = tuple(clean_name(name) for name in row)
            while names and not names[-1]:
                names = names[:-1]
            if not names or not all(names) or len(names) > len(level_names):
                raise UsageError(f"{list(row)} is not a path down the levels {list(level_names)}")
            keys = [names[end if repeated_names == "shared" else 0 : end + 1] for end in range(len(names))]
            paths.append(
                tuple(seen.setdefault(key, len(seen)) for seen, key in zip(indices, keys, strict=False))
            )
        if not paths:
            raise UsageError("a hierarchy needs at least one class")
        depth = max(map(len, paths))
        return cls(
            level_names[:depth],
            [[key[-1] for key in seen] for seen in indices[:depth]],
            [path + (MISSING,) * (depth - len(path)) for path in _down_to_leaves(paths)],
        )

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Hierarchy:
        """The inverse of `to_dict`."""
        return cls(data["level_names"], data["names"], data["paths"])

    def to_dict(self) -> dict[str, Any]:
        """Plain lists, strings and integers, as JSON and checkpoints hold them."""
        return {
            "level_names": list(self.level_names),
            "names": [list(level) for level in self._names],
            "paths": [list(path) for path in self.paths],
        }

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Hierarchy) and self.to_dict() == other.to_dict()

    def __hash__(self) -> int:
        return hash((self.level_names, self._names, self.paths))

    def __repr__(self) -> str:
        levels = ", ".join(f"{name}: {size}" for name, size in zip(self.level_names, self.sizes, strict=True))
        return f"Hierarchy({levels})"

    def name_rows(self) -> list[tuple[str, ...]]:
        """Every path as the names that `from_rows` takes."""
        return [tuple(self._names[level][i] for level, i in enumerate(_trimmed(path))) for path in self.paths]

    def names_of(self, row: Sequence[int]) -> list[str]:
        """The class names for a row of indices, less its missing levels."""
        return [names[index] for names, index in zip(self.classes, row, strict=True) if index != MISSING]

    def find(self, level: int, name: str) -> list[int]:
        """The classes of a level that go by this name: none, one, or several under different parents."""
        return list(self._by_name.get((level, clean_name(name)), ()))

    def lineage(self, level: int, index: int) -> tuple[int, ...]:
        """A class as a row of labels: its first listed ancestors, itself, then -1."""
        return self._first_path[level, index][: level + 1] + (MISSING,) * (len(self.sizes) - level - 1)

    def ancestors(self, level: int, index: int) -> set[Node]:
        """The (level, index) of a class and of all above it, along every path."""
        above = (self.ancestors(level - 1, parent) for parent in self._parents.get((level, index), ()))
        return {(level, index)}.union(*above)

    def within(self, name: str) -> Hierarchy:
        """The same classes, with only the paths through the class `name`, which may be a path like `a/b`."""
        spelt = {
            (level, index): "/".join(self._names[upper][path[upper]] for upper in range(level + 1))
            for (level, index), path in self._first_path.items()
        }
        found = {node for node in spelt if spelt[node] == name} or {
            (level, index) for level in range(len(self.sizes)) for index in self.find(level, name)
        }
        topmost = sorted(node for node in found if self.ancestors(*node) & found == {node})
        if not topmost:
            raise UsageError(f"there is no class {name!r}; the top level has {some_of(self.classes[0])}")
        if len(topmost) > 1:
            raise UsageError(
                f"{name!r} names several classes; choose one of {some_of([spelt[n] for n in topmost])}"
            )
        branch, (level, index) = copy.copy(self), topmost[0]
        branch.paths = tuple(path for path in self.paths if path[level] == index)
        return branch

    def parents(self, level: int) -> torch.Tensor:
        """bool [sizes[level], sizes[level - 1]]: row k marks the parents of class k, for level ≥ 1."""
        import torch

        if not 1 <= level < len(self.sizes):
            raise ValueError(f"level must be from 1 to {len(self.sizes) - 1}, not {level}")
        return self._tables(torch.device("cpu"))[level][level - 1][:-1].clone()

    def targets(self, labels: torch.Tensor) -> list[torch.Tensor]:
        """Turn int64 labels [N, levels] into a float32 multi-hot [N, K] for each level, on their device.

        A row marks the label and the ancestors of deeper labels along every path. It is all zero where
        the level is unlabelled (-1).
        """
        import torch

        if labels.ndim != 2 or labels.shape[1] != len(self.sizes):
            raise ValueError(f"labels must be [N, {len(self.sizes)}], not {list(labels.shape)}")
        tables = self._tables(labels.device)
        targets = []
        for upper, size in enumerate(self.sizes):
            marked = labels[:, upper, None] == torch.arange(size, device=labels.device)
            for level in range(upper + 1, len(self.sizes)):
                marked = marked | tables[level][upper][labels[:, level]]
            targets.append(marked.float())
        return targets

    def _tables(self, device: torch.device) -> list[list[torch.Tensor]]:
        """tables[level][upper][k] marks k's ancestors on `upper`. Index -1 finds an empty last row."""
        import torch

        if device not in self._ancestor_tables:
            tables = []
            for level, size in enumerate(self.sizes):
                found = [(k, *node) for k in range(size) for node in self.ancestors(level, k)]
                rows, uppers, columns = torch.tensor(found).T
                tables.append(
                    [torch.zeros(size + 1, width, dtype=torch.bool) for width in self.sizes[:level]]
                )
                for upper, table in enumerate(tables[-1]):
                    table[rows[uppers == upper], columns[uppers == upper]] = True
            self._ancestor_tables[device] = [[table.to(device) for table in level] for level in tables]
        return self._ancestor_tables[device]

    def _unique_names(self) -> tuple[tuple[str, ...], ...]:
        classes: list[tuple[str, ...]] = []
        for level, names in enumerate(self._names):
            counts = Counter(names)
            taken = set(names)
            unique = list(names)
            for index, name in enumerate(names):
                if counts[name] > 1:
                    unique[index] = f"{classes[-1][self._first_path[level, index][level - 1]]}/{name}"
                    while unique[index] in taken:
                        unique[index] += "'"
                    taken.add(unique[index])
            classes.append(tuple(unique))
        return tuple(classes)


def path_end(path: Sequence[int]) -> Node:
    """The deepest class in a row of indices."""
    return max((level, index) for level, index in enumerate(path) if index != MISSING)


def _trimmed(path: Sequence[int]) -> tuple[int, ...]:
    return tuple(index for index in path if index != MISSING)


def _down_to_leaves(paths: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Drop repeats and rows that only begin a longer one; continue a row that stops at a shared class."""
    below: dict[Node, dict[tuple[int, ...], None]] = defaultdict(dict)
    begun: set[tuple[int, ...]] = set()
    whole: dict[tuple[int, ...], list[tuple[int, ...]]] = {}
    for path in sorted(dict.fromkeys(paths), key=len, reverse=True):
        tails = below.get((len(path) - 1, path[-1])) or {(): None}
        whole[path] = [] if path in begun else [path + tail for tail in tails]
        for full in whole[path]:
            for end in range(1, len(full)):
                begun.add(full[:end])
                below[end - 1, full[end - 1]][full[end:]] = None
    return [full for path in dict.fromkeys(paths) for full in whole[path]]
