"""The main job on real images, with its routing done by the CUDA kernels under the host shim."""

import json

import host_shim
import pytest

from hcapsnet.cli import main

pytestmark = pytest.mark.slow

STEPS, LEVELS = 6, 3
# An epoch of one step, so that the history holds every step's loss. SGD, since Adam would hide a gradient
# of the wrong size: here, gradients that are 2% off move the losses by 3e-3 or more. At a higher rate,
# rounding alone can make two runs part.
SETTINGS = {
    "steps_per_epoch": 1,
    "batch_size": 20,
    "width": 0.25,
    "optimizer": "sgd",
    "learning_rate": 0.1,
    "init_std": 0.3,
    "level_weights": "fixed",
}


def train(out):
    flags = f"--recipe quick --epochs {STEPS} --train-limit 200 --test-limit 20 --device cpu --backend native"
    settings = [f"--set={name}={value}" for name, value in SETTINGS.items()]
    assert main(["train", "fashion-mnist", *flags.split(), *settings, "--quiet", "--out", str(out)]) == 0
    return [json.loads(line)["loss"] for line in (out / "history.jsonl").read_text().splitlines()]


def test_training_on_fashion_mnist_gives_the_cpu_paths_losses(tmp_path, monkeypatch):
    expected = train(tmp_path / "cpu")
    host_shim.use_cuda_sources(monkeypatch)
    losses = train(tmp_path / "cuda")

    assert host_shim.configure() >= 2 * STEPS * LEVELS, "a forward and a backward launch for each routing"
    assert len(losses) == STEPS and losses[-1] < 0.9 * losses[0]
    assert losses == pytest.approx(expected, rel=1e-4)
