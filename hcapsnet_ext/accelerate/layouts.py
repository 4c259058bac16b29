"""Orders of axes. A layout has a string of letters for each axis: ("", "i", "d", "je") is [1, I, D, J·E].

The batch may span four axes, as with the positions in a volume, and the input capsules three. Each has that
many letters. A weight that multiplies square poses has the letters p and q in place of e and d.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

Layout = tuple[str, ...]
Sizes = Mapping[str, int]
BATCH, INPUTS = "abcg", "ikl"
_NAMES = dict.fromkeys(BATCH, "B") | dict.fromkeys(INPUTS, "I") | {"p": "E", "q": "D"}


def size_of(letters: str, sizes: Sizes) -> int:
    return math.prod([sizes[letter] for letter in letters if letter in sizes])


def shape_of(layout: Layout, sizes: Sizes) -> tuple[int, ...]:
    return tuple([size_of(group, sizes) for group in layout])


def sizes_in(shape: Sequence[int], layout: Layout, known: Sizes) -> dict[str, int]:
    """The known sizes, with those of the batch and the inputs read from a shape."""
    sizes = dict(known)
    for group, length in zip(layout, shape, strict=True):
        for letter in group:
            if letter in BATCH + INPUTS:
                sizes[letter] = length // size_of(group.replace(letter, ""), known)
    return sizes


def rearranged(tensor: Tensor, source: Layout, target: Layout, sizes: Sizes) -> Tensor:
    """The tensor in another layout. A letter that only one layout has stands for an axis of size one."""
    given, wanted = "".join(source), "".join(target)
    letters = [letter for letter in given if letter in wanted and letter in sizes]
    order = [letters.index(letter) for letter in wanted if letter in letters]
    if order != sorted(order):
        tensor = tensor.reshape([sizes[letter] for letter in letters]).permute(order)
    shape = shape_of(target, {letter: sizes[letter] for letter in letters})
    return tensor if tensor.shape == shape else tensor.reshape(shape)


def layouts_of(shape: Sequence[int], units: Sequence[str], sizes: Sizes) -> Iterator[Layout]:
    """Every way in which these runs of letters, in any order and merged or not, make up a shape."""
    units = ["".join(letter for letter in unit if letter in sizes) for unit in units]
    units = [unit for unit in units if size_of(unit, sizes) > 1]
    if math.prod(shape) == size_of("".join(units), sizes):
        yield from _fillings(tuple(shape), units, sizes)


def _fillings(shape: tuple[int, ...], units: list[str], sizes: Sizes, group: str = "") -> Iterator[Layout]:
    """Fills one axis after another. `group` is what the first of them already has."""
    if not shape:
        yield ()
    elif size_of(group, sizes) == shape[0]:
        yield from ((group, *rest) for rest in _fillings(shape[1:], units, sizes))
    else:
        for index, unit in enumerate(units):
            if shape[0] % size_of(group + unit, sizes) == 0:
                yield from _fillings(shape, units[:index] + units[index + 1 :], sizes, group + unit)


def spelled(layout: Layout) -> str:
    """A layout as `from_weight` takes it, such as "1 I D (J E)"."""
    axes = []
    for group in layout:
        names = [_NAMES.get(letter, letter.upper()) for letter in group]
        text = " ".join(dict.fromkeys(names)) or "1"
        axes.append(f"({text})" if " " in text else text)
    return " ".join(axes)
