import numpy as np
import pytest
import torch

from hcapsnet.errors import UsageError
from hcapsnet.models.hcapsnet_presets import Architecture
from hcapsnet.recipe import Recipe
from hcapsnet.training import augment
from hcapsnet.training.config import fit_to_device


def test_published_schedule():
    rates = [Recipe().learning_rate_at(step, 5) for step in (0, 49, 50, 54, 55, 499)]
    assert rates == pytest.approx([1e-3 * 0.95**power for power in (0, 0, 1, 1, 2, 90)])


def test_step_schedule():
    recipe = Recipe(
        epochs=60, learning_rate=3, schedule="step", milestones=((41 / 60, 1 / 6), (51 / 60, 1 / 30))
    )
    rates = [recipe.learning_rate_at(2 * epoch, 2) for epoch in (0, 40, 41, 50, 51)]
    assert rates == pytest.approx([3, 3, 0.5, 0.5, 0.1])


@pytest.mark.parametrize(("warmup", "expected"), [(0.5, [2, 6, 6, 2]), (0, [7, 5, 3, 1]), (1, [1, 3, 5, 7])])
def test_linear_schedule(warmup, expected):
    recipe = Recipe(epochs=2, learning_rate=8, schedule="linear", warmup=warmup)
    assert [recipe.learning_rate_at(step, 2) for step in range(4)] == pytest.approx(expected)


def test_settings_are_read_from_text_and_survive_json():
    recipe = Recipe().updated(
        {"flip": "True", "mixup": "1", "milestones": "[[0.5, 0.1]]", "optimizer": "sgd"}
    )
    assert recipe == Recipe(flip=True, mixup=1.0, milestones=((0.5, 0.1),), optimizer="sgd")
    assert Recipe().updated(recipe.to_dict()) == recipe
    changed = Architecture().updated({"branches": "C8, C16 P", "init_std": "null", "decoder_units": "4,8"})
    assert changed == Architecture(branches=("C8", "C16 P"), init_std=None, decoder_units=(4, 8))
    assert Architecture().updated({"decoder_units": "4"}).decoder_units == (4,)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epoch": 1}, "did you mean 'epochs'"),
        ({"epochs": "1.5"}, "epochs must be a whole number"),
        ({"epochs": True}, "epochs must be a whole number"),
        ({"epochs": 0}, "at least 1"),
        ({"learning_rate": "NaN"}, "must be a number"),
        ({"optimizer": "lion"}, "one of adam, adamw, sgd, nesterov"),
        ({"shift": 2}, "between 0 and 1"),
        ({"milestones": "[[41, 0.1]]"}, "a number between 0 and 1"),
    ],
)
def test_bad_settings_are_named(changes, message):
    with pytest.raises(UsageError, match=message):
        Recipe().updated(changes)


def test_defaults_follow_the_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    cases = [("cpu", Recipe()), ("cuda", Recipe()), ("cuda", Recipe(epochs=10))]
    cases.append(("cuda", Recipe(precision="float32", compile=False)))
    fitted = [fit_to_device(recipe, torch.device(device), 60_000) for device, recipe in cases]
    assert [(recipe.precision, recipe.compile) for recipe in fitted] == [
        ("float32", False),
        ("bfloat16", True),
        ("bfloat16", False),
        ("float32", False),
    ]


@pytest.mark.parametrize(("native", "expected"), [(True, "bfloat16"), (False, "float32")])
def test_the_fastest_precision_follows_the_cpus_instructions(monkeypatch, native, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native}, raising=False)
    fitted = (fit_to_device(Recipe(precision=asked), torch.device("cpu"), 100) for asked in ("fastest", None))
    assert [recipe.precision for recipe in fitted] == [expected, "float32"]


def test_crops_lie_inside_the_image_and_fill_it():
    recipe = Recipe(mixup=0.0, shift=0.0, crop=0.3)
    draws = augment.draw(recipe, 500, (20, 40), np.random.default_rng(0))
    size, centre = draws[:, augment.CROP_SIZE], draws[:, augment.CROP_CENTRE]
    assert (centre.abs() + size).max() <= 1 + 1e-6
    assert 0.3 <= size.prod(1).min() < 0.32 and size.prod(1).max() > 0.95

    image = torch.rand(1, 3, 20, 40, generator=torch.Generator().manual_seed(0))
    size[0], centre[0] = torch.tensor([0.5, 0.25]), torch.tensor([-0.2, 0.25])
    expected = torch.nn.functional.interpolate(image[..., 10:15, 6:26], (20, 40), mode="bilinear")
    found = augment.augment_images(image, draws[:1], recipe)
    torch.testing.assert_close(found[..., 2:-2, 1:-1], expected[..., 2:-2, 1:-1], atol=1e-4, rtol=0)


def test_augmentation_equals_a_loop_over_samples():
    recipe = Recipe(mixup=1.0, shift=0.3, flip=True, erase=0.5)
    rng = np.random.default_rng(0)
    images = rng.normal(size=(32, 3, 7, 10)).astype(np.float32)
    draws = augment.draw(recipe, 32, (7, 10), rng)
    found = augment.augment_images(torch.from_numpy(images), draws, recipe)
    assert found.is_contiguous(memory_format=torch.channels_last)
    for index, (share, *whole) in enumerate(draws.tolist()):
        down, right, flip, top, bottom, left, end = map(int, whole[:7])
        image = share * images[index] + (1 - share) * images[index - 1]
        padded = np.pad(image[:, :, ::-1] if flip else image, ((0, 0), (3, 3), (3, 3)), mode="edge")
        expected = padded[:, 3 - down : 10 - down, 3 - right : 13 - right]
        expected[:, top:bottom, left:end] = 0
        np.testing.assert_allclose(found[index], expected, atol=1e-6)


def test_published_draws():
    draws = augment.draw(Recipe(), 20_000, (28, 40), np.random.default_rng(0))
    assert draws[:, augment.MIX].var().item() == pytest.approx(1 / (4 * 1.4), rel=0.03)  # of Beta(0.2, 0.2)
    assert draws[:, augment.SHIFT_ROWS].unique().tolist() == list(range(-3, 4))
    assert draws[:, augment.SHIFT_COLUMNS].unique().tolist() == list(range(-4, 5))
    assert not draws[:, augment.FLIP].any()
    assert draws[:, augment.TOP].equal(draws[:, augment.BOTTOM])


def test_mixing_with_an_unlabelled_image_keeps_the_label_and_lowers_its_weight():
    draws = augment.draw(Recipe(), 2, (4, 4), np.random.default_rng(0))
    draws[:, augment.MIX] = 0.75
    rows = torch.tensor([[1.0, 0, 0, 1, 0, 1, 1], [0, 1, 0, 0, 0, 1, 0]])
    upper, lower = augment.augment_targets(rows, draws, Recipe(), [2, 3])
    assert (upper.classes.tolist(), upper.known.tolist()) == ([[0.75, 0.25], [0.25, 0.75]], [1, 1])
    assert (lower.classes.tolist(), lower.known.tolist()) == ([[0, 1, 0], [0, 1, 0]], [0.75, 0.25])
