import pickle

import pytest
import torch
from torch.testing import assert_close

from hcapsnet_ext import MarginLoss

LENGTHS = torch.tensor([[0.5, 0.3, 0.0], [0.05, 1.0, 0.6]])
LABELS = torch.tensor([0, 1])
ONE_HOT = torch.nn.functional.one_hot(LABELS, 3)
LOSSES = torch.tensor([0.4**2 + 0.5 * 0.2**2, 0.5 * 0.5**2])


@pytest.mark.parametrize("target", [LABELS, LABELS.byte(), ONE_HOT, ONE_HOT.bool(), ONE_HOT.double()])
@pytest.mark.parametrize("input", [LENGTHS, LENGTHS[..., None] * torch.tensor([0.6, -0.8])])
def test_every_form_of_input_and_target(input, target):
    assert_close(MarginLoss(reduction="none")(input, target), LOSSES)


def test_reductions():
    assert_close(MarginLoss()(LENGTHS, LABELS), LOSSES.mean())
    assert_close(MarginLoss(reduction="sum")(LENGTHS, LABELS), LOSSES.sum())


def test_soft_targets_and_own_margins():
    loss = MarginLoss(0.8, 0.2, 2.0)(torch.tensor([[0.6]]), torch.tensor([[0.25]]))
    assert loss.item() == pytest.approx(0.25 * 0.2**2 + 2 * 0.75 * 0.4**2)


def test_zero_capsules_in_half_precision_have_a_finite_gradient():
    capsules = torch.zeros(2, 3, 4, dtype=torch.float16, requires_grad=True)
    loss = MarginLoss()(capsules, LABELS)
    loss.backward()
    assert_close(loss, torch.tensor(0.81))
    assert capsules.grad.isfinite().all()


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_out_of_range_is_an_error(label):
    with pytest.raises(RuntimeError, match="out of bounds"):
        MarginLoss()(LENGTHS, torch.tensor([0, label]))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weight", [None, torch.tensor([0.5, 3.0, 2.0])])
@pytest.mark.parametrize("ignored", [{}, {"ignore_index": 2}])
def test_samples_count_as_in_cross_entropy(reduction, weight, ignored):
    lengths = torch.cat([LENGTHS, torch.full((1, 3), torch.nan)]).requires_grad_()
    labels = torch.tensor([0, 1, ignored.get("ignore_index", -100)])
    loss = MarginLoss(reduction=reduction, weight=weight, **ignored)(lengths, labels)
    as_log_probabilities = -torch.cat([LOSSES, torch.ones(1)])[:, None].expand(3, 3)
    assert_close(
        loss,
        torch.nn.functional.nll_loss(as_log_probabilities, labels, weight, reduction=reduction, **ignored),
    )
    loss.sum().backward()
    assert lengths.grad[0].any() and not lengths.grad[2].any()


def test_labels_of_several_classes_or_none_take_their_mean_weight():
    weight, target = torch.tensor([1.0, 3.0, 8.0]), torch.tensor([[1, 1, 0], [0, 0, 0]])
    plain = MarginLoss(reduction="none")(LENGTHS, target)
    assert_close(
        MarginLoss(reduction="none", weight=weight)(LENGTHS, target), plain * torch.tensor([2.0, 4.0])
    )
    assert_close(MarginLoss(weight=weight)(LENGTHS, ONE_HOT), MarginLoss(weight=weight)(LENGTHS, LABELS))


def test_a_batch_that_is_all_ignored_has_no_loss():
    assert MarginLoss()(LENGTHS, torch.tensor([-100, -100])) == 0


def test_the_weight_is_stored_only_if_there_is_one():
    assert not MarginLoss().state_dict()
    assert MarginLoss(weight=torch.ones(3)).double().state_dict()["weight"].dtype == torch.float64


def test_a_loss_that_was_pickled_without_the_two_options_works():
    old = MarginLoss()
    del old.weight, old.ignore_index
    assert_close(pickle.loads(pickle.dumps(old))(LENGTHS, LABELS), LOSSES.mean())


@pytest.mark.parametrize("label", [-1, 3, -100, float("nan")])
@pytest.mark.parametrize("weight", [None, torch.ones(3)])
def test_a_label_outside_0_to_1_gives_nan(label, weight):
    lengths, target = torch.full((2, 3), 0.5), torch.tensor([[0, label, 0], [0, 1, 0]])
    assert MarginLoss(reduction="none", weight=weight)(lengths, target).isnan().tolist() == [True, False]
    assert MarginLoss(weight=weight)(lengths, target).isnan()
