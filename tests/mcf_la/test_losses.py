"""Each loss on a few voxels, against the paper's equations computed by hand."""

import math

import pytest
import torch

from common.training.losses import dice_loss, one_hot
from common.training.schedules import StepDecay, gaussian_ramp
from mcf_la.cdr import compute_rectification_loss, find_discrepancy
from mcf_la.dcplg import compute_consistency_loss, compute_pseudo_label_loss, sharpen_probabilities


def create_logits(*foreground):
    """One sample whose voxels have these probabilities of class 1."""
    p = torch.tensor(foreground, dtype=torch.float64)
    return torch.stack([1 - p, p]).log()[None]


A, B = create_logits(0.9, 0.6, 0.2, 0.3), create_logits(0.8, 0.4, 0.7, 0.1)
TRUTH = one_hot(torch.tensor([[1, 1, 0, 0]]), 2)


def test_dice_sums_over_the_batch():
    probabilities, targets = torch.tensor([[[0.9, 0.6]], [[0.2, 0.3]]]), torch.tensor([[[1.0, 1.0]], [[0.0, 0.0]]])
    # Σpy = 1.5, Σp² = 0.81 + 0.36 + 0.04 + 0.09, Σy² = 2
    assert dice_loss(probabilities, targets) == pytest.approx(1 - (3 + 1e-5) / (3.3 + 1e-5))


def test_dice_is_the_mean_over_classes():
    probabilities = torch.tensor([[[1.0, 0.0], [0.0, 0.5]]])
    assert dice_loss(probabilities, torch.eye(2)[None]) == pytest.approx((0 + (1 - 1 / 1.25)) / 2, abs=1e-5)


def test_discrepancy_is_the_xor_of_the_predictions():
    assert find_discrepancy(A, B).tolist() == [[False, True, True, False]]


def test_rectification_averages_over_the_discrepancy_mask_only():
    discrepancy = find_discrepancy(A, B)
    assert compute_rectification_loss(A, TRUTH, discrepancy) == pytest.approx((0.4**2 + 0.2**2) / 2)
    assert compute_rectification_loss(B, TRUTH, discrepancy) == pytest.approx((0.6**2 + 0.7**2) / 2)
    assert compute_rectification_loss(A, TRUTH, discrepancy, "ce") == pytest.approx(
        -(math.log(0.6) + math.log(0.8)) / 2
    )


def test_rectification_with_three_classes_is_a_mean_over_all_three():
    logits, truth = torch.tensor([0.5, 0.3, 0.2]).log().view(1, 3, 1), one_hot(torch.tensor([[1]]), 3)
    assert compute_rectification_loss(logits, truth, torch.tensor([[True]])) == pytest.approx((0.25 + 0.49 + 0.04) / 3)


@pytest.mark.parametrize("kind", ["mse", "ce"])
def test_rectification_is_zero_without_a_discrepancy(kind):
    assert compute_rectification_loss(A, TRUTH, find_discrepancy(A, A), kind) == 0


def test_sharpening_is_the_papers_power_formula():
    assert sharpen_probabilities(A, 0.1)[0, 1].tolist() == pytest.approx(
        [p**10 / (p**10 + (1 - p) ** 10) for p in (0.9, 0.6, 0.2, 0.3)]
    )


def test_sharpening_does_not_underflow_in_half_precision():
    assert sharpen_probabilities(torch.zeros(1, 14, 1, dtype=torch.float16), 0.1).sum() == pytest.approx(1, abs=1e-2)


def test_the_student_loss_is_the_squared_error_to_the_sharpened_teacher():
    a, b = create_logits(0.75), create_logits(0.4)
    # At T = 1/2, 0.75 becomes 9/10 and 0.4 becomes 4/13.
    assert compute_pseudo_label_loss(a, b, torch.tensor(True), 0.5) == pytest.approx((0.9 - 0.4) ** 2)
    assert compute_pseudo_label_loss(a, b, torch.tensor(False), 0.5) == pytest.approx((4 / 13 - 0.75) ** 2)


def test_consistency_is_the_squared_difference():
    assert compute_consistency_loss(A, B) == pytest.approx((0.01 + 0.04 + 0.25 + 0.04) / 4)


@pytest.mark.parametrize(("total", "first", "second"), [(6000, 2500, 5000), (120, 50, 100)])
def test_the_rate_drops_tenfold_twice_at_any_length(total, first, second):
    factors = [StepDecay([2500, 5000], 6000)(t / total) for t in (first - 1, first, second - 1, second)]
    assert factors == pytest.approx([1, 0.1, 0.1, 0.01])


def test_gaussian_ramp_values():
    assert [gaussian_ramp(progress) for progress in (0, 0.5, 1, 2)] == pytest.approx(
        [math.exp(-5), math.exp(-1.25), 1, 1]
    )
