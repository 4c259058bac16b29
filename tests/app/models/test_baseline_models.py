"""The baselines' sizes, mathematics and schedules."""

import math
from pathlib import Path

import pytest
import torch

import hcapsnet
from hcapsnet import Hierarchy
from hcapsnet.models import model_class
from hcapsnet.models.base import Target
from hcapsnet.models.leaves import Leaves

BASELINES = ["capsnet", "b-cnn", "condition-cnn", "hd-cnn"]
GREY, COLOUR, SMALL = (1, 28, 28), (3, 32, 32), (3, 10, 10)
RAGGED = Hierarchy.from_rows("abc", ["xpa", "xpb", "xqc", "yr"])


def built_in(name):
    path = Path(hcapsnet.__file__).parent / "data" / "hierarchies" / f"{name}.csv"
    return Hierarchy.from_csv(path, repeated_names="shared", header_line=1)


def binary(depth):
    rows = [[f"{leaf >> (depth - 1 - level)}" for level in range(depth)] for leaf in range(2**depth)]
    return Hierarchy.from_rows([f"level {level}" for level in range(depth)], rows)


def build(name, hierarchy, shape=SMALL, recipe="paper", **settings):
    torch.manual_seed(0)
    kind = model_class(name)
    architecture = kind.presets[recipe](shape, 50_000).architecture.updated({"width": 1 / 32, **settings})
    return kind(hierarchy, shape, architecture, "auto")


def batch(hierarchy, labels=None, shape=SMALL):
    labels = torch.tensor(hierarchy.paths if labels is None else labels)
    images = torch.randn(len(labels), *shape, generator=torch.Generator().manual_seed(1))
    return images, [Target(level, level.amax(1)) for level in hierarchy.targets(labels)]


def loss_of(model, images, targets):
    return model.loss(model(images, targets), images, targets)


@pytest.mark.parametrize(
    ("name", "recipe", "dataset", "shape", "expected"),
    [
        ("capsnet", "paper", "mnist", GREY, 8_215_568),
        ("capsnet", "noor", "cifar10", COLOUR, 17_385_472),
        ("capsnet", "noor", "cifar100", COLOUR, 44_664_832),
        ("b-cnn", "paper", "cifar10", COLOUR, 12_393_043),
        ("b-cnn", "cifar100", "cifar100", COLOUR, 12_493_504),
    ],
)
def test_published_parameter_counts(name, recipe, dataset, shape, expected):
    hierarchy = built_in(dataset)
    with torch.device("meta"):
        model = build(name, hierarchy, shape, recipe, width=1.0)
    statistics = [value for key, value in model.named_buffers() if "running_" in key]  # Keras counts them
    assert sum(tensor.numel() for tensor in (*model.parameters(), *statistics)) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "shape", "settings", "expected"),
    [
        ("paper", GREY, {}, [1152, 10, 16, 8]),
        ("noor", COLOUR, {}, [2304, 10, 16, 8]),
        ("xi", COLOUR, {}, [2048, 10, 16, 8]),
        ("xi", COLOUR, {"convolutions": 2}, [2048, 10, 16, 8]),
        ("xi", COLOUR, {"capsule_types": 64, "none_of_the_above": True}, [4096, 11, 16, 8]),
        ("paper", (3, 224, 224), {}, [1152, 10, 16, 8]),
    ],
)
def test_capsule_counts(recipe, shape, settings, expected):
    model = build("capsnet", built_in("cifar10"), shape, recipe, width=1.0, decoder_units=[1], **settings)
    assert list(model.members[0].routed[0].weight.shape) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", BASELINES)
@pytest.mark.parametrize(
    ("hierarchy", "shape"),
    [(binary(1), (1, 1, 1)), (binary(2), (3, 70, 33)), (binary(5), (1, 9, 9)), (RAGGED, SMALL)],
)
def test_any_depth_and_size_trains_every_live_parameter(name, hierarchy, shape):
    model = build(name, hierarchy, shape)
    images, targets = batch(hierarchy, shape=shape)
    for epoch in range(3):
        model.train().start_epoch(epoch, 3)
        model.zero_grad()
        loss_of(model, images, targets).backward()
        for parameter in model.parameters():
            assert parameter.grad.isfinite().all() if parameter.requires_grad else parameter.grad is None
    scores = model.eval()(images[:1]).scores
    assert [level.shape for level in scores] == [(1, size) for size in hierarchy.sizes]
    assert all(((level >= 0) & (level <= 1 + 1e-6)).all() for level in scores)


@pytest.mark.parametrize("name", BASELINES)
def test_an_unlabelled_level_leaves_the_loss(name):
    hierarchy = binary(3)
    settings = {"consistency_weight": 0} if name == "hd-cnn" else {}
    model = build(name, hierarchy, **settings)
    model.start_epoch(0, 1)
    model.eval().level_weights.copy_(torch.tensor([0, 0, 1]))
    images, targets = batch(hierarchy, [[0, 0, 1], [1, 3, 7], [1, -1, -1]])
    labelled = [Target(target.classes[:2], target.known[:2]) for target in targets]
    torch.testing.assert_close(loss_of(model, images, targets), loss_of(model, images[:2], labelled))


def test_leaves_of_a_ragged_hierarchy():
    leaves = Leaves(RAGGED, 3)
    scores = torch.tensor([[0.1, 0.2, 0.3, 0.4]])  # a, b, c, then r
    flat = {reduce: torch.cat(leaves.spread(scores, reduce), 1)[0].tolist() for reduce in ("amax", "sum")}
    assert flat["amax"] == pytest.approx([0.3, 0.4, 0.2, 0.3, 0.4, 0.1, 0.2, 0.3])
    assert flat["sum"] == pytest.approx([0.6, 0.4, 0.3, 0.3, 0.4, 0.1, 0.2, 0.3])
    target = leaves.target(batch(RAGGED, [[0, 0, 1], [1, 2, -1], [0, 0, -1]])[1])
    assert target.classes.tolist() == [[0, 1, 0, 0], [0, 0, 0, 1], [0, 0, 0, 0]]
    assert target.known.tolist() == [1, 1, 0]


def test_upper_levels_follow_one_path_of_a_dag():
    # By index alone, z's parents q and r would give q, and its grandparents x, which is not above q.
    dag = Hierarchy.from_rows("abc", ["xpa", "yqb", "xrz", "yqz"], repeated_names="shared")
    scores = Leaves(dag, 3).spread(torch.eye(3) / 2 + 0.1, "amax")
    answers = torch.stack([level.argmax(1) for level in scores], 1).tolist()
    assert [tuple(row) in dag.paths for row in answers] == [True] * 3


@pytest.mark.parametrize(("recipe", "margin_weight", "pixels"), [("paper", 1, 1), ("noor", 0.9995, 300)])
def test_capsnet_loss(recipe, margin_weight, pixels):
    hierarchy = binary(2)
    model = build("capsnet", hierarchy, recipe=recipe, init_std=0.5)
    images, targets = batch(hierarchy)
    output, present = model(images), targets[-1].classes
    lengths = (output.capsules[0].square().sum(-1) + 1e-7).sqrt()
    margin = present * (0.9 - lengths).relu() ** 2 + 0.5 * (1 - present) * (lengths - 0.1).relu() ** 2
    error = (model.reconstruct(output.capsules, [present]) - images).square().sum() / pixels
    expected = (margin_weight * margin.sum() + 0.0005 * error) / len(images)
    torch.testing.assert_close(model.loss(output, images, targets), expected)


def test_an_ensemble_averages_and_never_answers_none_of_the_above():
    hierarchy = binary(2)
    model = build("capsnet", hierarchy, ensemble=3, none_of_the_above=True, init_std=0.5)
    images, _ = batch(hierarchy)
    lengths = torch.stack([member(images).norm(dim=-1) for member in model.members])
    assert lengths.shape == (3, 4, 5)
    assert not lengths[0].allclose(lengths[1])
    torch.testing.assert_close(model(images).scores[-1], lengths.mean(0)[:, :4], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("recipe", "starts", "rates"),
    [
        ("paper", [0, 9, 19, 29], {40: 0.003, 41: 0.0005, 50: 0.0005, 51: 0.0001}),
        ("cifar100", [0, 14, 24, 34], {55: 0.001, 56: 0.0002, 70: 0.0002, 71: 0.00005}),
    ],
)
def test_b_cnn_schedules(recipe, starts, rates):
    model = build("b-cnn", binary(3), recipe=recipe)
    plan = model.presets[recipe](SMALL, 50_000).recipe
    first_seen = {}
    for epoch in range(plan.epochs):
        model.start_epoch(epoch, plan.epochs)
        first_seen.setdefault(tuple(round(100 * w) for w in model.level_weights.tolist()), epoch)
    assert first_seen == dict(zip([(98, 1, 1), (10, 80, 10), (10, 20, 70), (0, 0, 100)], starts, strict=True))
    assert {epoch: plan.learning_rate_at(epoch, 1) for epoch in rates} == pytest.approx(rates)


def test_condition_cnn_conditions_on_the_label_in_training_and_on_its_answer_otherwise():
    hierarchy = binary(2)
    model = build("condition-cnn", hierarchy).eval()
    images, targets = batch(hierarchy)
    with torch.no_grad():
        model.after_step()
        assert not model.conditions[0].any()
        plain = model(images).extras["logits"]
        model.conditions[0].copy_(torch.tensor([[3.0, 4, -1, 0], [-2, -2, 0, 0.1]]))
        model.after_step()
        condition = torch.tensor([[0.6, 0.8, 0, 0], [0, 0, 0, 1]])
        torch.testing.assert_close(model.conditions[0].data, condition)
        assert plain[1].min() >= 0
        for given, parents in ((targets, targets[0].classes), (None, plain[0].softmax(1))):
            expected = (plain[1] + parents @ condition).softmax(1)
            torch.testing.assert_close(model(images, given).scores[1], expected)


def test_hd_cnn_weighs_its_experts_by_group():
    hierarchy = built_in("cifar10-dag")
    model = build("hd-cnn", hierarchy).eval()
    images, _ = batch(hierarchy)
    features = model.shared(images)
    groups, expected = model.coarse(features).exp(), torch.zeros(len(images), 10)
    for group, members in enumerate(hierarchy.parents(2).T):
        expert = model.experts[str(group)](features).exp() if members.sum() > 1 else 1
        expected[:, members] += groups[:, [group]] * expert
    scores = model(images).scores
    torch.testing.assert_close(scores[1:], [groups, expected])
    torch.testing.assert_close(scores[2].sum(1), torch.ones(len(images)))


def test_hd_cnn_stages():
    hierarchy = binary(2)
    model = build("hd-cnn", hierarchy, dropout=0)
    images, targets = batch(hierarchy)
    model.start_run(torch.tensor([[0, 0], [0, 1], [0, -1], [1, 3]]))
    assert model.group_shares.tolist() == [0.75, 0.25]
    changed = []
    for epoch in range(3):
        model.train().start_epoch(epoch, 3)
        if epoch == 1:
            weights = [part.convolutions.state_dict() for part in (model.experts["1"], model.coarse)]
            torch.testing.assert_close(*weights)
        before = {key: value.clone() for key, value in model.state_dict().items()}
        model.zero_grad()
        loss_of(model, images, targets).backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        model.start_epoch(epoch, 3)  # as on resuming: the experts must not start again
        changed.append({k.split(".")[0] for k, v in model.state_dict().items() if not v.equal(before[k])})
    assert changed == [{"shared", "coarse"}, {"experts"}, {"shared", "coarse", "experts"}]
    assert not model.experts["1"].convolutions[0][0].weight.equal(model.coarse.convolutions[0][0].weight)

    output = model(images)
    drift = (output.scores[0].mean(0) - torch.tensor([0.75, 0.25])).square().sum()
    expected = -sum(map(math.log, output.scores[1].diagonal().tolist())) / 4 + 10 * drift.item()
    assert model.loss(output, images, targets).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize("activation", ["squash", "exponential"])
def test_a_stack_of_the_published_width_starts_with_usable_lengths(layers, activation):
    settings = {"width": 1.0, "stacked_layers": layers, "activation": activation, "decoder_units": [1]}
    model = build("capsnet", built_in("cifar10"), COLOUR, "xi", **settings)
    with torch.no_grad():
        lengths = model(torch.randn(2, *COLOUR) / 10).scores[-1]
    assert 0.1 < lengths.mean() < 0.9
