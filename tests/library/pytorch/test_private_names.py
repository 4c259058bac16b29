"""The library still works under a torch that has dropped one of the private names that it uses."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hcapsnet_ext
from hcapsnet_ext.runtime import torch_private

# torch needs the names itself, so they are hidden only while the library looks for them.
SCRIPT = """
import functools, sys, warnings
import torch.utils.flop_counter

*owners, name = sys.argv[1].split(".")
owner = functools.reduce(getattr, owners, torch)
hidden = getattr(owner, name)
delattr(owner, name)
from hcapsnet_ext import dynamic_routing, reference, squash
setattr(owner, name, hidden)

u, weight = torch.randn(2, 5, 4, requires_grad=True), torch.randn(5, 3, 2, 4)
def stored_program(u, weight):
    options = (3, "outputs", False, False, False, "squash", 1.0, 1e-7, False, torch.float32, False)
    return torch.ops.hcapsnet.route(u, weight, None, None, None, None, *options)[0]
with warnings.catch_warnings(record=True) as said:
    first, *others = [
        torch.autograd.grad(route(u, weight).sum(), u)
        for route in (reference.dynamic_routing, dynamic_routing, stored_program)
    ]
torch.testing.assert_close(others, [first, first], rtol=1e-3, atol=1e-3)
print(*[warning.message for warning in said], type(squash(u).grad_fn).__name__)
"""


def run_without(name):
    done = subprocess.run([sys.executable, "-c", SCRIPT, name], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.slow
def test_without_a_name_of_the_bypass_the_kernels_run_through_the_dispatcher():
    assert run_without("_C._dispatch_keys") == "HcapsnetSquashBackward"


@pytest.mark.slow
def test_without_a_name_of_the_operators_the_reference_runs_and_says_why():
    assert "lacks torch._C._AutoDispatchBelowAutograd" in run_without("_C._AutoDispatchBelowAutograd")


@pytest.mark.parametrize("name", [*torch_private.FOR_OPERATORS, *torch_private.FOR_BYPASS])
def test_this_torch_has_each_name(name):
    assert torch_private._missing([name, name + "_gone"]) == [f"torch.{name}_gone"]


def test_the_compilers_mark_is_the_public_functions():
    ours, theirs = (
        torch_private.run_while_tracing(lambda: 0),
        torch.compiler.assume_constant_result(lambda: 0),
    )
    assert vars(ours).items() <= vars(theirs).items() and vars(ours)


def test_no_other_file_uses_one():
    private = re.compile(r"\b(torch|forward_ad|profiler)(\.\w+)*\._(?!_)|from torch[\w.]* import .*\b_")
    files = Path(hcapsnet_ext.__file__).parent.rglob("*.py")
    assert [file.name for file in files if private.search(file.read_text("utf-8"))] == ["torch_private.py"]
