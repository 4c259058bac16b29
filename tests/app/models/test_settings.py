import pytest

from hcapsnet.errors import UsageError
from hcapsnet.models.hcapsnet_presets import Architecture
from hcapsnet.recipe import Recipe


def read(name, value):
    return getattr((Recipe if name in Recipe.names() else Architecture)().updated({name: value}), name)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("width", 2, 2.0),
        ("width", " 1e-1 ", 0.1),
        ("max_side", str(10**30), 10**30),
        ("compile", "None", None),
        ("compile", "False", False),
        ("encoder", "", ""),
        ("encoder", '"C8"', "C8"),
        ("backbone", "null", None),
        ("backbone", "12", "12"),
        ("branches", "", ("",)),
        ("branches", "[]", ()),
        ("decoder_units", [4, 8], (4, 8)),
        ("milestones", ((1, 2),), ((1.0, 2.0),)),
    ],
)
def test_a_value_takes_its_fields_type(name, value, expected):
    assert repr(read(name, value)) == repr(expected)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("width", float("inf"), "a number above 0"),
        ("width", "1e999", "a number above 0"),
        ("width", 10**400, "a number above 0"),
        ("width", object(), "a number above 0"),
        ("max_side", "2.0", "a whole number of at least 1"),
        ("flip", "1", "true or false"),
        ("init_std", "small", "a number of at least 0 or null"),
        ("milestones", "[[0.5]]", "[[a number between 0 and 1, a number of at least 0], ...]"),
        ("milestones", "[" * 10**5, "[[a number between 0 and 1, a number of at least 0], ...]"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_another_value_is_refused_with_the_type(name, value, expected):
    with pytest.raises(UsageError) as refusal:
        read(name, value)
    assert str(refusal.value).startswith(f"{name} must be {expected}, not ")
