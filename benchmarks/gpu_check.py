"""Check the kernels on a GPU, time them, and train with them. It ends with one file that holds it all."""

import argparse
import math
import re
import shutil
import signal
import time
from pathlib import Path

from gpu_checks.parts import Part, run_part
from gpu_checks.stages import STAGES, Setting

# Of a stage's time. With less, a part would hardly have imported torch.
_LEAST_SHARE = 0.04
_LONGEST_NOTE = 240


def run_stage(stage: str, parts: list[Part], seconds: float, out: Path) -> bool:
    """Run the parts, and rewrite the report before and after each. Returns whether none was at fault."""
    deadline, folder = time.monotonic() + seconds, out / f"stage-{stage}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    statuses, sections = {part.name: ("UNFINISHED", "") for part in parts}, list[str]()
    for part in parts:
        save(stage, statuses, sections, out)
        if (left := deadline - time.monotonic()) < _LEAST_SHARE * seconds:
            status, note, details = "out of time", "not started; raise --minutes", ""
        else:
            own_folder = folder / re.sub(r"\W+", "-", part.name)
            status, note, details = run_part(part, own_folder, min(left, part.share * seconds))
        is_fault = status == "failed" or (status == "out of time" and not part.optional)
        statuses[part.name] = status.upper() if is_fault else status, note[:_LONGEST_NOTE]
        sections += [f"### {part.name}: {status}", details]
        print(f"{stage}, {part.name}: {'. '.join(statuses[part.name])}", flush=True)
    save(stage, statuses, sections, out)
    return not any(status.isupper() for status, _ in statuses.values())


def save(stage: str, statuses: dict[str, tuple[str, str]], sections: list[str], out: Path) -> None:
    """Stages that earlier commands left in the folder stay in the report."""
    summary = "\n".join(f"- {name}: **{status}**. {note}" for name, (status, note) in statuses.items())
    text = "\n\n".join([f"## {stage}, {time.strftime('%Y-%m-%d %H:%M %Z')}", summary, *sections])
    (out / f"stage-{stage}/report.md").write_text(text, encoding="utf-8")
    stages = [file.read_text("utf-8") for name in STAGES for file in out.glob(f"stage-{name}/report.md")]
    (out / "gpu-check.md").write_text("\n\n".join(["# hcapsnet GPU check", *stages]) + "\n", encoding="utf-8")


def main(argv: list[str] | None = None) -> int:
    """The exit status is 1 if a part failed, or if one that is not optional ran out of time."""
    parser = argparse.ArgumentParser(description=__doc__, epilog="CUDA_VISIBLE_DEVICES chooses the GPU.")
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(STAGES)} (default: all)")
    add("--minutes", type=float, default=7, help="for each stage (default: %(default)s)")
    add("--data-dir", type=Path, metavar="DIR", help="Fashion-MNIST's files, for use offline")
    add("--out", type=Path, metavar="DIR", help="for the results (default: runs/gpu-check)")
    add("--rehearse", action="store_true", help="test this script: tiny sizes, on the CPU")
    arguments = parser.parse_args(argv)
    if unknown := [stage for stage in arguments.stages if stage not in STAGES]:
        parser.error(f"there is no stage {unknown[0]!r}; there are {', '.join(STAGES)}")
    if not 0 < arguments.minutes < math.inf:
        parser.error("--minutes must be a positive number")
    if arguments.data_dir and not arguments.data_dir.is_dir():
        parser.error(f"--data-dir {arguments.data_dir} is not a folder")
    out = arguments.out or Path("runs/gpu-check-rehearsal" if arguments.rehearse else "runs/gpu-check")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder --out {out}: {error.strerror}")

    # The parts do not get this process's signals, so it has to live to end them. nohup ignores SIGHUP.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    setting = Setting(arguments.rehearse, arguments.data_dir and arguments.data_dir.resolve())
    try:
        stages, seconds = dict.fromkeys(arguments.stages or STAGES), 60 * arguments.minutes
        return int(False in [run_stage(stage, STAGES[stage](setting), seconds, out) for stage in stages])
    except KeyboardInterrupt:
        return 130
    finally:
        print(f"\nEverything is in {out / 'gpu-check.md'}. Attach that file to a bug report.")


if __name__ == "__main__":
    raise SystemExit(main())
