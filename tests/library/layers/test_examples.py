import runpy
from pathlib import Path

import pytest
import torch

from hcapsnet.data import DataOptions, load_dataset

EXAMPLES = Path(__file__).parents[3] / "examples"
needs_images = pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").is_dir(), reason="needs dataset-fashion-mnist"
)


def test_capsnet_has_the_papers_size():
    model = runpy.run_path(str(EXAMPLES / "capsnet.py"))["CapsNet"]()
    assert sum(parameter.numel() for parameter in model.parameters()) == 8_215_568


@pytest.mark.slow
@needs_images
def test_capsnet_learns_real_images():
    arguments = "--channels 8 --types 2 --steps 100 --batch-size 32 --test-limit 500"
    assert runpy.run_path(str(EXAMPLES / "capsnet.py"))["main"](arguments.split()) > 0.5


@pytest.mark.slow
@needs_images
@pytest.mark.parametrize("iterations", [2, 3])
def test_matrix_capsules_have_the_references_losses(iterations):
    example = runpy.run_path(str(EXAMPLES / "matrix_capsules.py"))
    train = load_dataset("fashion-mnist", DataOptions(train_limit=20, test_limit=10)).train

    def losses(backend, rate=0.005):
        torch.manual_seed(0)
        model = example["MatrixCapsNet"](iterations, backend)
        return torch.stack([*example["training_losses"](model, train, torch.arange(2).repeat(6, 1), rate)])

    native = losses("native")
    torch.testing.assert_close(native, losses("reference"), rtol=1e-3, atol=0)
    assert native[-1] < 0.9 * losses("native", rate=0)[-1]


@pytest.mark.slow
@needs_images
def test_matrix_capsules_score_held_out_images(capsys):
    runpy.run_path(str(EXAMPLES / "matrix_capsules.py"))["main"](["--steps", "2", "--held-out", "60"])
    assert "accuracy on 60 held-out images" in capsys.readouterr().out


def test_recommender_learns():
    assert runpy.run_path(str(EXAMPLES / "recommender.py"))["main"](["--steps", "200"]) > 0.6


def test_recommender_gives_a_user_the_same_scores_in_any_batch_and_after_loading():
    example = runpy.run_path(str(EXAMPLES / "recommender.py"))
    model, loaded = (example["MultiInterest"]().eval() for _ in range(2))
    loaded.load_state_dict(model.state_dict())
    history, _ = example["sample_users"](3, "cpu")
    alone = history[1:2, history[1] != example["PADDING"]]
    torch.testing.assert_close(loaded(alone)[0], model(history)[1], rtol=1e-3, atol=1e-9)


@pytest.mark.slow
@needs_images
def test_hd_capsnet_learns_every_level():
    arguments = "--width 4 --steps 80 --batch-size 16 --test-limit 200"
    coarse, middle, fine = runpy.run_path(str(EXAMPLES / "hd_capsnet.py"))["main"](arguments.split())
    assert coarse > 0.9 and middle > 0.6 and fine > 0.35


@pytest.mark.slow
@needs_images
def test_two_items_scores_every_head_on_every_kind_of_image():
    example = runpy.run_path(str(EXAMPLES / "two_items.py"))
    results = example["main"](["--seeds=1", "--train-limit=3200", "--test-limit=100"])
    assert [tuple(scores.shape) for scores in results.values()] == [(3, 1)] * 4
    assert results["capsules, three iterations"][0] > 30

    images, pairs = example["scenes"](load_dataset("fashion-mnist", DataOptions(test_limit=50)).test)[
        "side by side"
    ]
    assert images.shape[1:] == (1, 28, 56) and (pairs[:, 0] != pairs[:, 1]).all()
    both, one = torch.zeros(2, len(pairs), 10)
    both.scatter_(1, pairs, 1)
    one.copy_(both).scatter_(1, pairs[:, :1], -1)
    assert [example["accuracy"](torch.nn.Identity(), scores, pairs) for scores in (both, one)] == [100, 0]
