"""Run by torchrun: `distributed_training.py DATA FOLDER DEVICE`. One launch serves several checks."""

import contextlib
import shutil
import signal
import sys
from pathlib import Path

import torch
from training_support import tiny_request, write_corners

from hcapsnet.data import DataOptions
from hcapsnet.errors import UsageError
from hcapsnet.models.hcapsnet import HCapsNet
from hcapsnet.runs.devices import choose_device
from hcapsnet.training import train
from hcapsnet.training.processes import join_processes
from hcapsnet.training.step import Objective
from hcapsnet.training.stopping import Interrupted

data, folder, device = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
models = []


def run(name, settings=(), data=data, **changes):
    options = {"device": device, "data_options": DataOptions(val_fraction=0.25), **changes}
    train(tiny_request(data, folder / name, {"precision": "float32", **dict(settings)}, **options))


def complaint(*arguments, **changes):
    try:
        run(*arguments, **changes)
    except UsageError as error:
        return str(error)


def freeze_in_the_second_epoch(model, epoch, epochs):
    models.append(model)
    model.stage = epoch
    model.encoder.requires_grad_(epoch != 1)


def signal_one_process(model, epoch, epochs):
    freeze_in_the_second_epoch(model, epoch, epochs)
    if epoch == 1 and processes.rank == 1:
        signal.raise_signal(signal.SIGTERM)


with join_processes(choose_device(device)) as processes:
    # Without BatchNorm or MixUp, which work within a process's share, the maths is that of one process.
    run("shared", {"encoder": "", "branches": "", "mixup": 0})

    # Some backbones have weights that their features do not depend on.
    build = HCapsNet.__init__
    HCapsNet.__init__ = lambda model, *given: (
        build(model, *given),
        model.add_module("spare", torch.nn.Linear(1, 1)),
    )[0]
    run("spare")
    HCapsNet.__init__ = build

    HCapsNet.start_epoch = signal_one_process
    with contextlib.suppress(Interrupted):
        run("broken", {"epochs": 3})
    stopped_early = not (folder / "broken" / "metrics.json").exists()
    HCapsNet.start_epoch = freeze_in_the_second_epoch
    own_copy = shutil.copytree(data, folder / "copy") if processes.rank else data
    run("broken", {"epochs": 3}, own_copy, resume=True)
    run("broken", {"epochs": 3}, own_copy, resume=True)  # which has finished
    run("unbroken", {"epochs": 3})

    found = {"model": models[-1].cpu().state_dict(), "stopped_early": stopped_early}
    found["complaint"] = complaint("unbroken")
    for name, other in {"fewer": {"per_class": 9}, "repainted": {"seed": 1}}.items():
        found[name] = complaint(
            "refused", data=write_corners(folder / name, **other) if processes.rank else data
        )
    found["absent"] = complaint("refused", data=folder / "absent" if processes.rank else data)
    found["seed"] = complaint("refused", seed=processes.rank)

    # Only the second process lacks a compiler.
    Objective.compile = lambda objective, **_: processes.rank and setattr(objective, "forward", None)
    run("uncompiled", {"epochs": 3, "compile": True})
    torch.save(found, folder / f"rank{processes.rank}.pt")
