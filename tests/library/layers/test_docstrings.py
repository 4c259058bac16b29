"""The reference pages are made from the docstrings, so those are complete and their examples run."""

import doctest
import inspect
import re
from typing import Any

import pytest
import torch
from manual import text_of

import hcapsnet_ext as ext
from hcapsnet_ext import plans

PUBLIC = {name: getattr(module, name) for module in (ext, plans) for name in module.__all__}
METHODS = [
    ext.RoutingCapsules.from_weight,
    ext.RoutingCapsules.convert_state_dict,
    ext.SpreadLoss.linear_margin,
    ext.SpreadLoss.sigmoid_margin,
]
WITH_EXAMPLES = PUBLIC | {method.__name__: method for method in METHODS}


def is_layer(value):
    return isinstance(value, type) and issubclass(value, torch.nn.Module)


CALLABLES = {
    **{name: value for name, value in WITH_EXAMPLES.items() if inspect.isroutine(value) or is_layer(value)},
    **{f"{name}.forward": value.forward for name, value in PUBLIC.items() if is_layer(value)},
}


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_example_runs(name):
    names = {"torch": torch, "plans": plans, **PUBLIC}
    examples = doctest.DocTestParser().get_doctest(WITH_EXAMPLES[name].__doc__, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted and not failed


@pytest.mark.parametrize("name", CALLABLES)
def test_every_argument_and_the_result_are_described(name):
    value = CALLABLES[name]
    text, signature = inspect.getdoc(value), inspect.signature(value)
    arguments = text.partition("Args:\n")[2].partition("\n\n")[0]
    described = re.findall(r"^    \**(\w+): ", arguments, re.MULTILINE)
    assert described == [argument for argument in signature.parameters if argument != "self"]
    assert is_layer(value) or ("Returns:" in text and signature.return_annotation is not Any)


def test_the_reference_page_lists_every_public_name():
    listed = re.findall(r"^\.\. auto\w+:: (?:[\w.]+\.)?(\w+)", text_of("library.rst"), re.MULTILINE)
    assert set(PUBLIC) - set(listed) == {"reference"}
