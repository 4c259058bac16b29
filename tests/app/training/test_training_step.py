"""The step that a GPU captures and a CPU runs. The cases marked CUDA need a GPU."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from training_plain import PlainLoop
from training_support import tiny_trainer

from hcapsnet.data import DataOptions
from hcapsnet.training.events import EpochDone
from hcapsnet.training.step import Totals
from hcapsnet_ext import routing_path

pytestmark = pytest.mark.slow

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
OPTIMIZERS = ["adam", "adamw", "sgd", "nesterov", "muon"]


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


def step_losses(trainer, epochs=2):
    losses = []
    trainer.step.prepare()
    for epoch in range(epochs):
        for batch in trainer.batches.epoch(epoch):
            trainer.step.totals.zero_()
            trainer.step(batch)
            losses.append(Totals.from_tensor(trainer.step.totals).loss)
    return losses


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recipe", ["paper", "fast"])
def test_the_trainer_computes_what_a_plain_loop_does(corners, tmp_path, device, recipe):
    # A larger epsilon, or Adam turns the rounding noise of vanishing gradients into whole steps.
    settings = {
        "epochs": 3,
        "decay_after": 1,
        "adam_eps": 1e-4,
        "precision": "float32",
        "learning_rate": 0.01,
        "muon_rate": 1,
    }
    trainer = tiny_trainer(corners, tmp_path, settings, device, recipe=recipe)
    other = tiny_trainer(corners, tmp_path, settings, device, recipe=recipe, backend="reference")
    plain, split = PlainLoop(other.model, other.recipe), other.dataset.train
    list(trainer.fit())

    for epoch, record in enumerate(trainer.progress.history):
        assert list(record["level_weights"].values()) == pytest.approx(plain.model.level_weights.tolist())
        order, draws = other.batches.plan(epoch)
        assert sorted(order.flatten().tolist()) == list(range(len(split)))
        losses = [
            plain.step(
                split.images(rows), split.labels[rows], row_draws, other.recipe.learning_rate_at(step, 4)
            )
            for step, (rows, row_draws) in enumerate(zip(order, draws, strict=True), 4 * epoch)
        ]
        assert record["loss"] == pytest.approx(sum(losses) / 4, rel=1e-4)
        assert list(record["train_accuracy"].values()) == [right / plain.seen for right in plain.right]
        plain.end_epoch()
    expected = dict(plain.model.named_parameters())
    torch.testing.assert_close(dict(trainer.model.named_parameters()), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_native_and_reference_routing_give_the_same_losses(corners, tmp_path, device):
    native, reference = (
        tiny_trainer(corners, tmp_path, {"precision": "float32"}, device, backend=backend)
        for backend in ("native", "reference")
    )
    assert (native.model.routing_path(), reference.model.routing_path()) == (
        device.split(":")[0],
        "reference",
    )
    assert step_losses(native) == pytest.approx(step_losses(reference), rel=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_stays_close_to_float32(corners, tmp_path, device):
    half, full = (
        step_losses(tiny_trainer(corners, tmp_path, {"precision": precision}, device), epochs=1)
        for precision in ("bfloat16", "float32")
    )
    assert half != full
    assert half == pytest.approx(full, rel=0.03)


def test_warming_up_gives_every_parameter_a_gradient(corners, tmp_path):
    """Tuning can compare the plans only by gradients that are not zero."""
    trainer = tiny_trainer(corners, tmp_path, {"crop": 0.5})
    trainer.step.warm_up(1)
    assert [name for name, weight in trainer.model.named_parameters() if not weight.grad.any()] == []


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_warming_up_changes_nothing(corners, tmp_path, optimizer):
    plain, warmed = (tiny_trainer(corners, tmp_path, {"optimizer": optimizer}) for _ in range(2))
    for trainer in (plain, warmed):
        trainer.model.encoder.append(torch.nn.Dropout(0.3))
        for batch in trainer.batches.epoch(0):
            if trainer is warmed:
                trainer.step.warm_up(2)
            trainer.step(batch)
    plain_state, warmed_state = (
        (trainer.model.state_dict(), trainer.step.optimizer.state(), trainer.step.totals)
        for trainer in (plain, warmed)
    )
    torch.testing.assert_close(warmed_state, plain_state, rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("optimizer", "nesterov"), [("sgd", False), ("nesterov", True)])
def test_sgd_follows_pytorchs_with_a_changing_rate(corners, tmp_path, device, optimizer, nesterov):
    trainer = tiny_trainer(corners, tmp_path, {"optimizer": optimizer, "learning_rate": 0.5}, device)
    twins = copy.deepcopy(list(trainer.model.parameters()))
    expected = torch.optim.SGD(twins, momentum=0.9, nesterov=nesterov)
    trainer.step.prepare()
    for batch in trainer.batches.epoch(0):
        trainer.step(batch)
        for twin, parameter in zip(twins, trainer.model.parameters(), strict=True):
            twin.grad = parameter.grad.clone()
        expected.param_groups[0]["lr"] = batch.learning_rate.item()
        expected.step()
    torch.testing.assert_close(list(trainer.model.parameters()), twins)


class Recorder(TorchDispatchMode):
    """Notes each operator with its shapes and plain arguments: what a CUDA graph would freeze."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        if operator.namespace != "profiler":
            self.calls.append((str(operator), [getattr(leaf, "shape", leaf) for leaf in leaves]))
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_step_is_the_same_and_reads_nothing_back(corners, tmp_path, optimizer):
    settings = {"optimizer": optimizer, "flip": True, "crop": 0.5, "consistency_weight": 1, "max_side": 4}
    trainer = tiny_trainer(corners, tmp_path, settings)
    trainer.step.warm_up(1)
    steps = []
    for epoch in range(2):
        batches = trainer.batches.epoch(epoch)
        for _ in range(2):
            batch = next(batches)
            with Recorder() as recorder:
                trainer.step(batch)
            steps.append(recorder.calls)
        trainer.model.end_epoch([0.9, 0.1])
    assert len(set(map(repr, steps))) == 1  # as text, since an argument may be NaN
    names = {name for name, _ in steps[0]}
    assert any("_fused_" in name and "tensor_lr" in name for name in names)
    on_the_host = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "lift_fresh", "aten.equal")
    assert not [name for name in names if any(part in name for part in on_the_host)]


@pytest.mark.parametrize("device", DEVICES)
def test_streamed_images_train_like_resident_ones(corners, tmp_path, device):
    streamed, resident = (
        tiny_trainer(corners, tmp_path, device=device, data_options=DataOptions(memory_gb=limit))
        for limit in (0, 1)
    )
    assert (streamed.batches.split.resident, resident.batches.split.resident) == (False, True)
    assert step_losses(streamed) == step_losses(resident)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_a_new_stage_can_thaw_and_freeze_parameters(corners, tmp_path, device, optimizer):
    trainer = tiny_trainer(corners, tmp_path, {"epochs": 3, "optimizer": optimizer}, device)
    model, seen = trainer.model, []

    def start_epoch(epoch, epochs):
        model.stage = epoch
        model.encoder.requires_grad_(epoch == 1)
        seen.append(model.encoder[0][0].weight.clone())

    model.start_epoch = start_epoch
    model.after_step = lambda: model.branches[0].routing.weight.clamp_(min=0)
    list(trainer.fit())
    assert seen[0].equal(seen[1])
    assert not seen[1].equal(seen[2])
    assert seen[2].equal(model.encoder[0][0].weight)
    assert model.branches[0].routing.weight.min() == 0


def test_a_short_run_ends_with_true_batch_norm_statistics(corners, tmp_path):
    settings = {"batch_norm_momentum": 0.01, "epochs": 1}
    trainer = tiny_trainer(corners, tmp_path, settings)
    list(trainer.fit())
    convolution, _, norm = trainer.model.encoder[0]
    features = convolution(trainer.model.standardise(trainer.dataset.train.images(range(32)))).relu()
    torch.testing.assert_close(norm.running_mean, features.mean((0, 2, 3)))
    assert norm.momentum == 0.01


@pytest.mark.gpu
def test_an_epoch_never_waits_for_the_gpu(corners, tmp_path, monkeypatch):
    trainer = tiny_trainer(corners, tmp_path, {"batch_size": 2}, "cuda:0")
    assert trainer.model.routing_path() == routing_path("cuda")
    planned = trainer.batches.epoch

    def watched(*arguments):
        batches = planned(*arguments)
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield from batches
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(trainer.batches, "epoch", watched)
    assert next(event for event in trainer.fit() if isinstance(event, EpochDone)).record["loss"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"overlap_levels": True}, {"compile": True}])
def test_graph_replays_equal_eager_steps(corners, tmp_path, settings):
    captured = tiny_trainer(corners, tmp_path, {"precision": "float32", **settings}, "cuda:0")
    eager = tiny_trainer(corners, tmp_path, {"precision": "float32", "cuda_graph": False}, "cuda:0")
    if not settings:  # compiled dropout draws other numbers
        for trainer in (captured, eager):
            trainer.model.encoder.append(torch.nn.Dropout(0.3))
    assert step_losses(captured) == pytest.approx(step_losses(eager), rel=1e-4)
    assert (captured.step.captured, captured.step.compiled) == (True, "compile" in settings)
