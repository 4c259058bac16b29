import math

import pytest
import torch
from training_support import targets_of, tree

from hcapsnet import HCapsNet, Hierarchy
from hcapsnet.errors import UsageError
from hcapsnet.models import hcapsnet_presets, losses
from hcapsnet_ext.functional import squash

FASHION, CIFAR, MARINE = (1, 28, 28), (3, 32, 32), (3, 64, 64)
SMALL = {"encoder": "C8", "branches": ["C8s2"], "decoder_units": [8]}


def build(hierarchy, shape, recipe="paper", **changes):
    torch.manual_seed(0)
    return HCapsNet(hierarchy, shape, HCapsNet.presets[recipe](shape, 1000).architecture.updated(changes))


def outline(*arguments, **changes):
    with torch.device("meta"):
        return build(*arguments, **changes)


def parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


def primary_capsules(model):
    return [branch.routing.in_capsules for branch in model.branches]


def loss_of(model, images, labels):
    targets = targets_of(model.hierarchy, labels)
    return model.loss(model(images, targets), images, targets)


@pytest.mark.parametrize(
    ("sizes", "shape", "count", "capsules", "statistics"),
    [
        ((2, 6, 10), FASHION, 14_172_293, [2304] * 3, 4800),
        ((2, 7, 10), CIFAR, 18_247_543, [1024, 512, 256], 5888),
        ((8, 20, 100), CIFAR, 23_727_991, [1024, 512, 256], 5888),
        ((2, 10, 38), MARINE, 54_442_871, [4096, 2048, 1024], 5888),
    ],
)
def test_published_sizes(sizes, shape, count, capsules, statistics):
    with torch.device("meta"):
        model = HCapsNet(tree(*sizes), shape)
    assert parameters(model) == count
    assert primary_capsules(model) == capsules
    assert sum(b.numel() for name, b in model.named_buffers() if "running" in name) == statistics


@pytest.mark.parametrize(
    ("changes", "cifar", "fashion"),
    [
        ({"branches": ""}, [2048] * 3, [4608] * 3),
        ({"encoder": ""}, [4096, 2048, 1024], [4096] * 3),
        ({"encoder": "", "branches": ""}, [384] * 3, [98] * 3),
        ({"pad_encoder": True}, [1024, 512, 256], [4096] * 3),
    ],
)
def test_ablations_have_the_derived_capsule_counts(changes, cifar, fashion):
    assert primary_capsules(outline(tree(2, 7, 10), CIFAR, **changes)) == cifar
    assert primary_capsules(outline(tree(2, 6, 10), FASHION, **changes)) == fashion


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ((2, 6, 10), [0.444, 0.333, 0.222]),
        ((2, 7, 10), [0.447, 0.316, 0.237]),
        ((8, 20, 100), [0.469, 0.422, 0.109]),
        ((2, 10, 38), [0.48, 0.40, 0.12]),
        ((10,), [1.0]),
    ],
)
def test_initial_level_weights(sizes, expected):
    assert build(tree(*sizes), (1, 4, 4), **SMALL).level_weights.tolist() == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [0.2542, 0.4025, 0.3429]),
        ({"level_prior": "fine"}, [0.0463, 0.3634, 0.5898]),
        ({"level_prior": "fine", "level_weights": "fixed"}, [0.9995 * size / 19 for size in (2, 7, 10)]),
    ],
)
def test_level_weights_after_the_authors_logged_epoch(changes, expected):
    model = build(tree(2, 7, 10), (1, 4, 4), **SMALL, **changes)
    model.end_epoch([0.79299, 0.53561, 0.47247])
    assert model.level_weights.tolist() == pytest.approx(expected, abs=5e-5)


def test_level_weights_without_errors_or_labels():
    assert losses.dynamic_level_weights([0.5, 0.5], [1.0, 1.0], [0.3, 0.7], 1.0) == [0.3, 0.7]
    assert losses.dynamic_level_weights([0.5, 0.5], [0.2, None], [0.3, 0.7], 1.0) == [1.0, 0.0]


@pytest.mark.parametrize(("error", "scale"), [("mean", 1), ("sum", 36)])
def test_loss_follows_the_published_formula(error, scale):
    model = build(tree(2, 4), (1, 6, 6), **SMALL, reconstruction_error=error, reconstruction_weight=0.1)
    images, targets = torch.randn(3, 1, 6, 6), targets_of(model.hierarchy, [[0, 0], [1, 1], [0, 2]])
    output = model(images, targets)
    drawn = model.decoder(output.capsules, [target.classes for target in targets])
    expected = 0.1 * scale * ((drawn - images) ** 2).mean()
    for weight, capsules, (t, _) in zip(model.level_weights, output.capsules, targets, strict=True):
        length = (capsules.square().sum(-1) + 1e-7).sqrt()
        margins = t * (0.9 - length).relu() ** 2 + 0.5 * (1 - t) * (length - 0.1).relu() ** 2
        expected += weight * margins.sum(1).mean()
    torch.testing.assert_close(model.loss(output, images, targets), expected)


def test_unlabelled_levels_leave_the_loss():
    model = build(tree(2, 4), (1, 6, 6), **SMALL, reconstruction_weight=0).eval()
    images = torch.randn(2, 1, 6, 6)
    loss_of(model, images, [[0, -1], [1, -1]]).backward()
    assert model.branches[0].routing.weight.grad.any()
    assert not model.branches[1].routing.weight.grad.any()

    model.level_weights.copy_(torch.tensor([0.0, 1.0]))
    torch.testing.assert_close(
        loss_of(model, images, [[0, 2], [1, -1]]), loss_of(model, images[:1], [[0, 2]])
    )


def test_consistency_loss_compares_each_class_with_its_longest_parent():
    rows = [["a", "x"], ["a", "y"], ["b", "y"], ["b", "z"]]
    hierarchy = Hierarchy.from_rows(["upper", "lower"], rows, repeated_names="shared")
    images, targets = torch.randn(1, 1, 4, 4), targets_of(hierarchy, [[0, 0]])
    totals = []
    for weight in (0, 2):
        model = build(hierarchy, (1, 4, 4), **SMALL, consistency_weight=weight)
        output = model(images, targets)
        output.scores = [torch.tensor([[0.2, 0.6]]), torch.tensor([[0.5, 0.8, 0.1]])]
        totals.append(model.loss(output, images, targets).item())
    assert totals[1] - totals[0] == pytest.approx(2 * (0.3**2 + 0.2**2), abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "shape", "changes"),
    [
        ((3,), (1, 1, 1), {}),
        ((1, 3), (3, 2, 9), {}),
        ((2, 3, 4, 5, 6), (3, 70, 21), {}),
        ((2, 4), (1, 5, 5), {"encoder": "", "branches": ""}),
        ((2, 4), (1, 9, 7), {"primary_capsules": "convolutional", "decoder": "convolutional"}),
        ((2, 4), (1, 3, 3), {"pad_encoder": False, "pad_branches": False, "consistency_weight": 1}),
    ],
)
@pytest.mark.parametrize("recipe", ["quick", "paper", "efficient"])
def test_every_parameter_learns_at_any_size_and_depth(recipe, sizes, shape, changes):
    model = build(tree(*sizes), shape, recipe, width=0.05, **changes)
    images = torch.randn(2, *shape)
    loss_of(model, images, model.hierarchy.paths[:2]).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    # A lone class may start beyond its margin, with nothing to learn.
    assert all(b.routing.weight.grad.any() for b in model.branches if b.routing.out_capsules > 1)

    output = model.eval()(images)
    assert [scores.shape for scores in output.scores] == [(2, size) for size in sizes]
    if recipe != "efficient":
        assert model.reconstruct(output.capsules, output.scores).shape == images.shape
    for coupling in model.coupling_maps(images):
        torch.testing.assert_close(coupling.sum(1), torch.ones_like(coupling[:, 0]))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["quick", "paper", "fast"])
@pytest.mark.parametrize("size", [(224, 224), (480, 100)])
def test_weights_stop_growing_with_the_image(recipe, size):
    side = HCapsNet.presets[recipe](MARINE, 1000).architecture.max_side
    limit = parameters(outline(tree(2, 10, 38), (3, side, side), recipe))
    assert parameters(outline(tree(2, 10, 38), (3, *size), recipe)) < 1.05 * limit


def test_initial_weights_are_those_of_keras():
    model = build(tree(2, 10), CIFAR, width=0.5)
    convolution, _, norm = model.encoder[1]
    assert convolution.weight.abs().max().item() == pytest.approx(math.sqrt(6 / (2 * 32 * 9)), rel=0.01)
    assert not convolution.bias.any()
    assert (norm.eps, norm.momentum) == (1e-3, 0.01)
    assert model.branches[1].routing.weight.std().item() == pytest.approx(0.1, rel=0.01)


def test_small_collections_get_more_epochs_and_smaller_batches():
    small, large = (hcapsnet_presets.quick(CIFAR, images).recipe for images in (300, 60_000))
    assert small.epochs > large.epochs
    assert 300 // small.batch_size >= 16


def test_cross_entropy_of_each_level_and_of_the_leaves(ragged):
    model = build(ragged, (1, 4, 4), "efficient", encoder="C8")
    images, targets = torch.randn(2, 1, 4, 4), targets_of(ragged, [[0, 1, -1], [0, -1, -1]])
    output = model(images)
    odds = [capsules.square().sum(-1).add(1e-7) ** 3.5 for capsules in output.capsules]
    torch.testing.assert_close(output.scores, [level / level.sum(1, keepdim=True) for level in odds])
    coarse, medium, fine = (level.log() for level in output.scores)
    (animal, rock), (pet, fish), (cat, dog) = coarse[0], medium[0], fine[0]
    leaves = torch.stack([animal + pet + cat, animal + pet + dog, animal + 2 * fish, 3 * rock]) / 3
    entropy = torch.nn.CrossEntropyLoss(label_smoothing=0.1)
    by_level = entropy(coarse, torch.tensor([0, 0])) + entropy(medium[0], torch.tensor(1))
    expected = by_level / 3 + entropy(leaves, torch.tensor(2))
    torch.testing.assert_close(model.loss(output, images, targets), expected)


@pytest.mark.parametrize("lengths", [[0.5, 1.0, 3.0], [0.0, 1.0, 1e6]])
def test_unsquashed_odds_are_the_fourth_power_of_the_length_before_the_squash(lengths):
    model = build(tree(3), (1, 4, 4), "fine-tune", encoder="C8")
    lengths = torch.tensor([lengths], requires_grad=True)
    capsules = squash(lengths[..., None] * torch.full((16,), 0.25))
    model.branches[0].register_forward_hook(lambda *_: capsules)
    (scores,) = model(torch.zeros(2, 1, 4, 4)).scores
    torch.testing.assert_close(scores, lengths**4 / (lengths**4).sum())
    assert torch.autograd.grad(scores[0, 1].log(), lengths)[0].isfinite().all()


def test_a_head_for_fine_tuning_starts_with_all_classes_alike():
    capsules = build(tree(3, 40), CIFAR, "fine-tune", width=0.25)(torch.randn(4, *CIFAR)).capsules
    torch.testing.assert_close(
        torch.cat(capsules, 1).norm(dim=-1), torch.full((4, 43), 0.5), atol=0.05, rtol=0
    )


def test_efficient_routes_at_every_level_and_its_linear_twin_does_not():
    routed, linear = (
        build(tree(2, 5), CIFAR, "efficient", width=0.1, head=head) for head in ("pooled", "linear")
    )
    assert [(b.routing.out_capsules, b.routing.iterations) for b in routed.branches] == [(2, 2), (5, 2)]
    torch.testing.assert_close(linear.encoder.state_dict(), routed.encoder.state_dict())
    output = linear(torch.randn(3, *CIFAR))
    assert (linear.routing_path(), output.capsules) == (None, [])
    torch.testing.assert_close([level.sum(1) for level in output.scores], [torch.ones(3)] * 2)


@pytest.mark.parametrize("name", ["torchvision/mobilenet_v3_small", "timm/test_resnet"])
def test_backbones_take_grey_images_and_learn_more_slowly(name):
    model = build(tree(2, 4), (1, 40, 33), "quick", backbone=name)
    loss_of(model, torch.randn(2, 1, 40, 33), [[0, 0], [1, 1]]).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    factors = {name.split(".")[0]: model.learning_rate_factor(name) for name, _ in model.named_parameters()}
    assert factors == {"encoder": 0.01, "branches": 1.0, "decoder": 1.0}
    assert not any(module.training for module in model.train().encoder.modules())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"encoder": "C8 X"}, "'X' in 'C8 X' is not a layer"),
        ({"backbone": "resnet18"}, "timm/NAME or torchvision/NAME"),
        ({"backbone": "torchvision/nothing"}, "no classification model"),
        ({"backbone": "timm/nothing"}, "Unknown model"),
        ({"backbone": "timm/resnet18.nothing"}, "Invalid pretrained tag"),
        ({"head": "linear"}, "reconstruction_weight must be 0"),
        ({"routing": "self"}, "iterations must be 1"),
        ({"routing": "em", "routing_bias": True}, "routing_bias must be false"),
        ({"backbone": "torchvision/resnet18", "backbone_stages": 2}, "unless the backbone is timm's"),
    ],
)
def test_bad_architectures_are_named(changes, message):
    with pytest.raises(UsageError, match=message):
        build(tree(2), CIFAR, **changes)


@pytest.mark.parametrize("channels", [1, 3])
def test_the_quick_decoder_starts_as_the_average_of_its_levels(channels):
    decoder = build(tree(2, 3), (channels, 8, 8), "quick", **SMALL).decoder
    capsules, masks = [torch.randn(2, 2, 16), torch.randn(2, 3, 16)], [torch.ones(2, 2), torch.ones(2, 3)]
    drawn = [level(given.flatten(1)) for level, given in zip(decoder.levels, capsules, strict=True)]
    torch.testing.assert_close(decoder(capsules, masks), 6 * (drawn[0] + drawn[1]) / 2 - 3)
