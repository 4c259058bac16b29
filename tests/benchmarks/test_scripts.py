"""The cases that each script gives to the harness, at tiny sizes."""

import json
import re
from argparse import Namespace

import batches
import blocks
import em
import pytest
import routing
import special_cases
import torch
from em_benchmark.baselines import FORMS
from em_benchmark.shapes import Shape
from harness.case import OURS, TRAINING, make_step
from harness.measure import Row
from routing_benchmark.shapes import select_shapes
from routings import ROUTINGS

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a script, and returns its exit status and the names of the timed contenders by group and case."""
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)  # its imports take seconds

    def run(script, arguments):
        status = script.main([*arguments.split(), "--budget", "0.0001", "--out", str(tmp_path)])
        rows = json.loads((tmp_path / f"{script.__name__}.json").read_text())["rows"]
        return status, {
            (row["group"], row["case"]): [
                name for name, each in row["contenders"].items() if "seconds" in each
            ]
            for row in rows
        }

    return run


def assert_is_the_definition(case, baseline):
    inputs = case.make_inputs(torch.device("cpu")).converted(torch.float64)
    results = (make_step(form, inputs, TRAINING)() for form in (case.forms[baseline], case.definition))
    torch.testing.assert_close(*results, rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize("baseline", ["broadcast", "einsum", "factored"])
@pytest.mark.parametrize(
    "options", ["1", "3", "3,detach", "3,logits,mask", "3,shared", "3,shared,mask,detach"]
)
def test_each_baseline_is_dynamic_routing(baseline, options):
    assert_is_the_definition(routing.make_case(*select_shapes([f"7,6,3,4,5,{options}"], False)), baseline)


@pytest.mark.parametrize("baseline", FORMS)
def test_each_baseline_is_em_routing(baseline):
    assert_is_the_definition(em.make_case("", Shape(2, 5, 4, 2, 3, 3)), baseline)


def test_the_random_shapes_are_seeded():
    chosen = select_shapes(["random"], on_gpu=False)
    assert len(chosen) == 100 and chosen[15].describe() == "27, 6, 1, 3, 13, 1, shared, logits"


@pytest.mark.parametrize("device", DEVICES)
def test_em_routing_is_timed_beside_the_chosen_baselines(run, device):
    status, timed = run(em, f"--device {device} --shapes 3,5,4,2,2,2 --baselines einsum")
    assert (status, timed) == (0, {("EM routing", "3,5,4,2,2,2"): [OURS, "einsum"]})


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_every_rule_on_the_blocks_is_timed(run, device):
    status, timed = run(blocks, f"--device {device} --shapes tiny")
    assert status == 0 and list(timed.values()) == [[OURS], [OURS, "einsum"], [OURS], [OURS, "reference"]]


@pytest.mark.slow
def test_a_wrong_rule_is_not_timed(run, monkeypatch):
    monkeypatch.setattr(blocks, "agreement", lambda *arguments, right=blocks.agreement: 2 * right(*arguments))
    status, timed = run(blocks, "--device cpu --shapes 3,5,4,2,4,3 --contenders hcapsnet")
    assert status == 1 and [case for (_, case), names in timed.items() if not names] == ["on the blocks"]


@pytest.mark.slow
def test_the_sweep_has_every_routing_at_every_batch_size(run):
    status, timed = run(batches, "--device cpu --shape 1,5,4,3,4,2 --batches 2 1 --passes forward+backward")
    assert status == 0
    assert timed == {(name, f"batch {size}"): [OURS, "reference"] for name in ROUTINGS for size in (1, 2)}


def test_the_sweep_names_its_worst_step_and_its_worst_ratio():
    arguments = Namespace(shape="tiny", batches=[1, 2, 3, 6], routings=["dynamic"], against=None)
    arguments.device = torch.device("cpu")
    (cases,) = batches.make_races(arguments)
    rows = [
        Row(
            case, "float32", TRAINING, {OURS: {"seconds": [ours] * 3}, "reference": {"seconds": [theirs] * 3}}
        )
        for case, ours, theirs in zip(cases, [2, 2, 9, 27], [1, 4, 9, 54], strict=True)
    ]
    assert batches.summarise(rows, arguments)[-1].endswith("| 3 (batch 2 to 3) | 0.5 (batch 1) |")


@pytest.mark.parametrize("device", DEVICES)
def test_tiny_calls_are_compared_with_the_empty_function(run, device, capsys):
    assert run(special_cases, f"--device {device} --cases tiny-call --passes forward+backward")[0] == 0
    assert len(re.findall(r"[\d.]+ × empty Function", capsys.readouterr().out)) == 2


def test_each_special_case_is_beside_one_of_its_own_race():
    for race in (race for races in special_cases.CASES.values() for race in races):
        names = [case.name for case in race]
        assert len(set(names)) == len(names) and all(case.beside in ("", *names) for case in race)
