"""The GPU check's own logic, and each of its stages at a tiny size on the CPU."""

import argparse
import importlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import gpu_check
import pytest
import torch
import training
from gpu_checks.parts import Part, run_part
from gpu_checks.stages import BENCHMARKS, STAGES, Setting
from routing_benchmark.shapes import select_shapes

pytestmark = pytest.mark.slow

SLEEP = "import time; print('asleep'); time.sleep(600)"


def script(name, code, **options):
    return Part(name, ["-c", code], **options)


def statuses(out):
    return dict(re.findall(r"^- (.*): \*\*(.*)\*\*", (out / "gpu-check.md").read_text("utf-8"), re.MULTILINE))


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs one stage with the given parts, and returns the exit status."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def check(stage, *parts):
        monkeypatch.setitem(STAGES, stage, lambda setting: list(parts))
        return gpu_check.main([stage, "--out", str(tmp_path)])

    return check


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        ("correct", ["agree with the reference", "first call in a capture", "compute-sanitizer"]),
        ("speed", ["× best baseline", "Time in each kernel"]),
        ("train", ["backend: cpu", "our loop, native routing"]),
    ],
)
def test_a_rehearsal_of_each_stage(tmp_path, stage, expected):
    arguments = [sys.executable, BENCHMARKS / "gpu_check.py", stage, "--rehearse", "--out", "out"]
    finished = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    report = (tmp_path / "out/gpu-check.md").read_text("utf-8")
    assert finished.returncode == 0, report
    assert all(text in report for text in expected) and f"{stage}, " in finished.stdout
    assert set(statuses(tmp_path / "out").values()) <= {"passed", "skipped"}


def test_a_stopped_benchmark_still_gives_its_tables_and_its_wrong_results(tmp_path):
    code = "open('routing.md', 'w').write('| tiny | differs from float64 |'); raise KeyboardInterrupt"
    status, note, details = run_part(script("routing", code), tmp_path / "part", 300)
    assert (status, note) == ("failed", "| tiny | differs from float64 |") and note in details


class ParsedError(Exception):
    """Stops a script as soon as it has accepted its arguments."""


def test_the_real_benchmarks_arguments_are_valid(monkeypatch):
    def parse_and_stop(parser, argv, parse=argparse.ArgumentParser.parse_args):
        raise ParsedError(parse(parser, argv))

    for script, *arguments in (part.arguments for part in STAGES["speed"](Setting())):
        main = importlib.import_module(Path(script).stem).main
        with monkeypatch.context() as patch, pytest.raises(ParsedError) as parsed:
            patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
            main(arguments)
        if script.endswith("routing.py"):
            assert select_shapes(parsed.value.args[0].shapes, on_gpu=True)
    loops = training.contenders(torch.device("cuda"))
    plain, ours, *others = (
        loops[int(row) - 1]
        for part in STAGES["train"](Setting())
        if "--rows" in part.arguments
        for row in part.arguments[part.arguments.index("--rows") + 1 :]
    )
    assert plain.plain and ours.backend == "native" and all(loop in (plain, *others) for loop in loops)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_the_check_fails(tmp_path):
    status, note, _ = run_part(STAGES["correct"](Setting())[1], tmp_path / "part", 300)
    assert status == "failed" and "cannot run" in note


def test_failures_are_recorded_and_the_rest_go_on(check, tmp_path, capsys):
    parts = [
        script("raises", r"raise ValueError('a | b\nadvice')"),
        script("crashes", "import os; os.kill(os.getpid(), 9)"),
        script("sees the others", "print(open('../../gpu-check.md').read().count('FAILED'))"),
    ]
    assert check("correct", *parts) == 1
    assert list(statuses(tmp_path).values()) == ["FAILED"] * 2 + ["passed"]
    table = capsys.readouterr().out
    assert all(text in table for text in ("ValueError: a | b", "status -9", "passed. 2"))
    assert "Traceback" in (tmp_path / "gpu-check.md").read_text()


@pytest.mark.parametrize("optional", [False, True])
def test_a_part_is_stopped_at_its_share_of_the_time(check, tmp_path, optional):
    parts = script("hangs", SLEEP, share=0.001, optional=optional), script("next", "")
    assert check("speed", *parts) == (0 if optional else 1)
    assert statuses(tmp_path) == {"hangs": "out of time" if optional else "OUT OF TIME", "next": "passed"}


def test_no_part_starts_after_the_stages_time(tmp_path):
    assert not gpu_check.run_stage("train", [script("hangs", SLEEP), script("late", "")], 0.5, tmp_path)
    assert "late: **OUT OF TIME**. not started" in (tmp_path / "gpu-check.md").read_text()


def test_stages_run_alone_share_the_report_and_replace_their_own_results(check, tmp_path):
    check("train", script("stale", "1 / 0"))
    check("correct", script("kept", ""))
    assert check("train", script("fresh", "")) == 0
    report = (tmp_path / "gpu-check.md").read_text()
    assert "stale" not in report and report.index("kept") < report.index("fresh")


def test_a_signal_ends_the_part_and_leaves_a_report(tmp_path):
    sleeper = f"import os; open('../../pid', 'w').write(str(os.getpid())); {SLEEP}"
    code = (
        "import gpu_check, sys; "
        f"gpu_check.STAGES['speed'] = lambda _: [gpu_check.Part('slow', ['-c', {sleeper!r}])]; "
        f"sys.exit(gpu_check.main(['speed', '--out', {str(tmp_path)!r}]))"
    )
    process, pid = subprocess.Popen([sys.executable, "-c", code], cwd=BENCHMARKS), tmp_path / "pid"
    while process.poll() is None and not (pid.exists() and pid.read_text()):
        time.sleep(0.05)
    process.terminate()
    assert process.wait() == 130 and statuses(tmp_path) == {"slow": "UNFINISHED"}
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid.read_text()), 0)


@pytest.mark.parametrize(
    ("bodies", "status", "note"),
    [
        (["pass", "assert 0"], "failed", "1 failed, 1 passed"),
        (["pytest.skip('no tool')"], "skipped", "1 skipped"),
    ],
)
def test_pytests_results_are_counted(tmp_path, bodies, status, note):
    tests = "".join(f"def test_{number}(): {body}\n" for number, body in enumerate(bodies))
    (tmp_path / "test_it.py").write_text(f"import pytest\n{tests}")
    result = run_part(
        Part("tests", ["-m", "pytest", "-q", str(tmp_path / "test_it.py")]), tmp_path / "part", 300
    )
    assert result[0] == status and note in result[1]


@pytest.mark.parametrize(("accuracy", "status"), [(0.9, "passed"), (0.1, "failed"), (float("nan"), "failed")])
def test_a_run_must_learn(tmp_path, accuracy, status):
    metrics = json.dumps({"accuracy": {"coarse": 1, "fine": accuracy}, "backend": "cuda", "train_seconds": 1})
    code = f"import os; os.mkdir('run'); open('run/metrics.json', 'w').write({metrics!r})"
    assert run_part(script("recipe", code, least_accuracy=0.85), tmp_path / "part", 300)[0] == status


@pytest.mark.parametrize(
    "arguments", ["fast", "--minutes 0", "--data-dir missing", f"--out {Path(__file__).name}/x"]
)
def test_usage_errors(arguments, capsys, monkeypatch):
    monkeypatch.chdir(Path(__file__).parent)
    with pytest.raises(SystemExit):
        gpu_check.main(arguments.split())
    assert arguments.split()[0] in capsys.readouterr().err.splitlines()[-1]
