import base64
import io

import numpy as np
import pytest
import torch
from PIL import Image

from hcapsnet import Hierarchy
from hcapsnet.data import Split
from hcapsnet.decoding import decode_path
from hcapsnet.models.base import Model, Output
from hcapsnet.report import plot_by_epoch
from hcapsnet.report.capsules import SWEEP_OFFSETS, CapsuleViews
from hcapsnet.report.mistakes import confident_mistakes, confusions

ROWS = [["animal", "cat"], ["plant", "oak"], ["animal", "dog"], ["rock"]]
HIERARCHY = Hierarchy.from_rows(["coarse", "fine"], ROWS)
CAT, OAK, DOG, ROCK = HIERARCHY.paths


def split_of(*labels, greys=None):
    pixels = (
        torch.tensor(greys or range(len(labels)), dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 1, 4, 4)
    )
    return Split([f"{n}.png" for n in range(len(labels))], torch.tensor(labels), (1, 4, 4), pixels)


def pixels_of(address):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))))


def test_confusion_matrices_keep_siblings_together():
    true, predicted = torch.tensor([CAT, DOG, DOG, OAK, CAT]), torch.tensor([CAT, OAK, OAK, CAT, ROCK])
    fine = confusions(HIERARCHY, true, predicted)[1]
    assert fine.rows == [
        ("cat", "animal", 2, [1, 0, 0], 2),
        ("dog", "", 0, [0, 0, 2], 2),
        ("oak", "plant", 1, [1, 0, 0], 1),
    ]
    assert fine.pairs == [("dog", "oak", 2), ("oak", "cat", 1)]


def test_a_matrix_of_many_classes_becomes_a_picture():
    many = Hierarchy.from_rows(["class"], [[str(n)] for n in range(200)])
    (confusion,) = confusions(many, torch.tensor([[3], [150]]), torch.tensor([[3], [7]]))
    assert np.argwhere(pixels_of(confusion.picture) == 0).tolist() == [[3, 3], [150, 7]]
    assert (confusion.rows, confusion.pairs) == ([], [("150", "7", 1)])


def test_mistakes_are_ranked_by_their_first_wrong_score():
    split = split_of(DOG, CAT, OAK, (0, -1), ROCK)
    coarse = torch.tensor([[0.99, 0, 0], [0.99, 0, 0], [0.75, 0, 0], [0.99, 0, 0], [0, 0, 0.99]])
    fine = torch.tensor([[0.5, 0, 0], [0.99, 0, 0], [0, 0, 0.25], [0, 0, 0.99], [0.99, 0, 0]])
    first, second = confident_mistakes(
        HIERARCHY, split, [coarse, fine], decode_path(HIERARCHY, [coarse, fine])
    )
    assert (first.file, first.true, pixels_of(first.picture).max()) == ("2.png", ["plant", "oak"], 2)
    assert first.predicted == [("animal", 0.75, True), ("dog", 0.25, True)]
    assert (second.file, [guess.wrong for guess in second.predicted]) == ("0.png", [False, True])
    assert confident_mistakes(HIERARCHY, split_of(CAT), [coarse[:1], fine[:1]], torch.tensor([CAT])) == []


def test_mistakes_of_every_level_are_shown_whatever_its_scale():
    true, predicted = [OAK] * 30 + [DOG] * 30, torch.tensor([CAT] * 60)
    scores = [torch.full((60, 3), 0.9), torch.linspace(0.1, 0.2, 60)[:, None].expand(-1, 3)]
    files = [mistake.file for mistake in confident_mistakes(HIERARCHY, split_of(*true), scores, predicted)]
    assert files == [f"{n}.png" for n in (*range(9), *range(59, 50, -1))]


class FineCapsules(Model):
    """Capsules on the fine level alone. It draws class k's first dimension, (k + 1) / 4, as a grey."""

    def forward(self, images):
        return Output([], [torch.tensor([0.25, 0.5, 0.75]).view(1, 3, 1).repeat(len(images), 1, 2)])

    def reconstruct(self, capsules, masks):
        return (capsules[0][..., 0] * masks[0]).sum(dim=1).view(-1, 1, 1, 1).expand(-1, 1, 4, 4)

    def coupling_maps(self, images):
        return [torch.eye(4)[:3].view(1, 3, 2, 2).expand(len(images), -1, -1, -1)]


def test_capsule_views_follow_the_predicted_class():
    model = FineCapsules(HIERARCHY, (1, 4, 4), None, "auto")
    views = CapsuleViews(model, split_of(CAT, DOG, greys=[120, 200]), torch.tensor([OAK, DOG]))
    assert [(given.caption, pixels_of(drawn.picture).max()) for given, drawn in views.reconstructions()] == [
        ("cat", 128),
        ("dog", 191),
    ]

    ((names, strips),) = views.sweeps().items()
    assert names == ("fine", "oak")
    drawn, ignored = (pixels_of(strip)[0, ::5] / 255 for strip in strips)
    assert drawn == pytest.approx(0.5 + np.array(SWEEP_OFFSETS), abs=1 / 255)
    assert ignored == pytest.approx(0.5, abs=1 / 255)

    brightest = [pixels_of(row[1].picture).sum(axis=2)[::2, ::2].argmax() for row in views.couplings()]
    assert brightest == [1, 2]


def test_views_that_show_nothing_are_left_out():
    model = FineCapsules(HIERARCHY, (1, 4, 4), None, "auto")
    model.reconstruct = lambda capsules, masks: 0.63 + 0.01 * FineCapsules.reconstruct(model, capsules, masks)
    model.coupling_maps = lambda images: [0.3 + 0.01 * FineCapsules.coupling_maps(model, images)[0]]
    views = CapsuleViews(
        model, split_of(CAT, DOG, *[OAK] * 8, greys=[120] * 5 + [200] * 5), torch.tensor([OAK] * 10)
    )
    assert (views.reconstructions(), views.sweeps(), views.couplings()) == ([], {}, [])


def test_plots_by_run_and_by_level():
    def history(*fine):
        return [
            {"epoch": n, "train_accuracy": {"coarse": 1.0, "fine": value}, "val_accuracy": None}
            for n, value in enumerate(fine, 1)
        ]

    def lines(panels):
        figure = plot_by_epoch({"a": history(0.25, 0.5), "b": history(None, 0.75)}, "accuracy", panels=panels)
        return {axes.get_title(): [line.get_xydata().tolist() for line in axes.lines] for axes in figure.axes}

    assert lines("run")["b"] == [[[1, 100], [2, 100]], [[2, 75]]]
    assert lines("level")["fine"] == [[[1, 25], [2, 50]], [[2, 75]]]
