import pytest
import torch

from hcapsnet.runs.evaluation import summarise
from hcapsnet.runs.summary import metrics_table

CAT, DOG, FISH, ROCK, PET = (0, 0, 0), (0, 0, 1), (0, 1, -1), (1, -1, -1), (0, 0, -1)


def scores_for(hierarchy, paths):
    return [0.1 + 0.8 * level for level in hierarchy.targets(torch.tensor(paths))]


def test_the_headline_covers_leaves_of_every_depth(ragged):
    true = [CAT, CAT, DOG, FISH, FISH, ROCK, ROCK, ROCK, PET]
    said = [CAT, CAT, DOG, CAT, DOG, ROCK, CAT, CAT, ROCK]
    metrics = summarise(ragged, scores_for(ragged, said), torch.tensor(true))
    leaves, levels = metrics["leaves"], metrics["decodings"]["path"]["levels"]
    assert (metrics["accuracy"]["fine"], leaves["accuracy"], leaves["images"]) == (1, 0.5, 8)
    assert [level["images"] for level in levels.values()] == [9, 6, 3]
    assert [(leaf["name"], leaf["recall"], leaf["predicted"]) for leaf in leaves["classes"]] == [
        ("fish", 0, 0),
        ("rock", 1 / 3, 1),
        ("cat", 1, 5),
        ("dog", 1, 2),
    ]
    assert leaves["mean_recall"] == pytest.approx(7 / 12)
    text = metrics_table(metrics)
    assert text.splitlines()[2] == "Accuracy on the leaves: 50.00 of 8 images; mean recall 58.33"
    assert "Never predicted: 1 of 4 classes" in text and "--min-probability" not in text


def test_no_label_reaches_a_leaf(ragged):
    metrics = summarise(ragged, scores_for(ragged, [CAT]), torch.tensor([PET]), 1.0)
    assert metrics["leaves"] == {
        "images": 0,
        "classes": [],
        **dict.fromkeys(["accuracy", "mean_recall", "severity"]),
    }
    assert "leaves" not in metrics_table(metrics)


def test_a_higher_minimum_answers_fewer_images_and_more_of_them_rightly(ragged):
    cat = torch.tensor([0.97, 0.85, 0.6, 0.55])
    certain = torch.tensor([[1.0, 0.0]] * 4)
    scores = [certain, certain, torch.stack([cat, 1 - cat], dim=1)]
    metrics = summarise(ragged, scores, torch.tensor([CAT, CAT, DOG, CAT]), 1.0)
    assert [(row["answered"]["fine"], row["accuracy"]["fine"]) for row in metrics["thresholds"]] == [
        (1, 0.75),
        (0.5, 1),
        (0.5, 1),
        (0.25, 1),
        (0.25, 1),
        (0, None),
    ]
    assert all(row["answered"]["medium"] == 1 for row in metrics["thresholds"])
    assert "100.00 (25.00)" in metrics_table(metrics)
