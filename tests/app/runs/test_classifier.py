import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import hcapsnet
from hcapsnet.errors import UsageError


@pytest.fixture(scope="module")
def classifier(learnt_run):
    return hcapsnet.load(learnt_run, "cpu")


def test_every_form_of_an_image_gets_the_files_answer(classifier, corners):
    file = corners / "top/right/0.png"
    expected, grey = classifier.predict(file), np.asarray(Image.open(file))
    colour = np.stack([grey] * 3, axis=-1)
    assert expected[0].classes["fine"] == "top/right"
    with open(file, "rb") as opened:
        for form in (
            opened,
            file.read_bytes(),
            grey,
            grey[..., None],
            colour,
            colour[None],
            grey[None, None],
        ):
            assert classifier.predict(form) == expected
        assert not opened.closed
    mixed = classifier.predict([io.BytesIO(file.read_bytes()), colour, file])
    assert [(answer.classes, answer.file) for answer in mixed] == [
        (expected[0].classes, name) for name in (None, None, file)
    ]


def test_a_folder_gives_its_images_with_their_names(classifier, corners):
    answers = classifier.predict(corners / "bottom")
    assert [answer.file for answer in answers] == sorted((corners / "bottom").rglob("*.png"))
    assert all(answer.classes["fine"] == f"bottom/{answer.file.parent.name}" for answer in answers)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (np.zeros((9, 9, 3)), r"must be uint8 .* not float64 \[9, 9, 3\]"),
        (np.zeros((3, 9, 9), np.uint8), r"not uint8 \[3, 9, 9\]"),
        ([np.zeros((9, 9), np.uint8), b"text"], "cannot read image 1: not an image"),
        (io.StringIO(), "binary mode"),
        (7, "not int"),
    ],
)
def test_what_is_no_image_is_named(classifier, images, message):
    with pytest.raises(UsageError, match=message):
        classifier.predict(images)


def test_the_capsules_lengths_are_the_scores(classifier, corners):
    capsules = classifier.capsules(corners / "top")
    assert [level.shape for level in capsules] == [(20, 2, 16), (20, 4, 16)]
    lengths = [level.norm(dim=-1) for level in capsules]
    torch.testing.assert_close(lengths, classifier.scores(corners / "top"), atol=1e-3, rtol=0)


def test_a_probability_cuts_the_path_where_it_falls_short(classifier, corners):
    calibrated, file = replace(classifier, temperature=3.0), corners / "top/left/0.png"
    (paths,) = calibrated.best_paths(file, 9)
    assert [paths[0]] == calibrated.predict(file)
    leaves = {path.classes["fine"]: path.probabilities["fine"] for path in paths}
    assert list(leaves.values()) == sorted(calibrated.probabilities(file)[1][0].tolist(), reverse=True)
    coarse, fine = paths[0].probabilities.values()
    assert coarse == pytest.approx(leaves["top/left"] + leaves["top/right"])
    assert calibrated.predict(file, min_probability=(coarse + fine) / 2)[0].classes == {"coarse": "top"}


def test_only_answers_within_a_branch_with_probabilities_conditional_on_it(classifier, corners):
    calibrated, file = replace(classifier, temperature=30.0), corners / "top/left/0.png"
    everywhere = {
        path.classes["fine"]: path.probabilities["fine"] for path in calibrated.best_paths(file, 4)[0]
    }
    (paths,) = calibrated.best_paths(file, 4, only="bottom")
    total = everywhere["bottom/left"] + everywhere["bottom/right"]
    assert {path.classes["fine"]: path.probabilities["fine"] for path in paths} == pytest.approx(
        {name: everywhere[name] / total for name in ("bottom/left", "bottom/right")}
    )
    assert calibrated.predict(file, only="bottom") == paths[:1]
    assert calibrated.predict(file, only="bottom", min_probability=0.999)[0].classes == {"coarse": "bottom"}
    assert classifier.predict(file, only="top/right")[0].classes["fine"] == "top/right"


def test_a_branch_is_named_by_its_topmost_class_or_its_path(dag):
    rows = [
        ["belts", "belts", "belts"],
        ["belts", "belts", "buckles"],
        ["tops", "other"],
        ["hats", "caps", "other"],
    ]
    hierarchy = hcapsnet.Hierarchy.from_rows("abc", rows)
    assert hierarchy.within("belts").paths == hierarchy.paths[:2]
    assert hierarchy.within("hats/caps/other").paths == hierarchy.paths[3:]
    with pytest.raises(UsageError, match="choose one of tops/other, hats/caps/other"):
        hierarchy.within("other")
    for index, name in enumerate(dag.classes[1]):
        assert {path[1] for path in dag.within(name).paths} == {index}
