"""Equations 6 to 9, on voxels computed by hand."""

import math

import pytest
import torch

from admt_acdc.ccm import compute_entropy_bits, compute_entropy_ensemble, resolve_conflicts
from semiseg import Batch, compute_pseudo_labels, segmentation_loss


def create_voxels(*foreground):
    """Two classes, one sample."""
    return torch.tensor([[[1 - p for p in foreground], list(foreground)]])


def label_voxels(teachers, student, conflicts, threshold):
    batch = Batch(images=student[:, :1], labels=torch.empty(0))
    return compute_pseudo_labels(resolve_conflicts(teachers, student, conflicts), batch, threshold)


def test_entropy_is_in_bits():
    assert compute_entropy_bits(create_voxels(0.5, 1.0, 0.25)).flatten().tolist() == pytest.approx([1, 0, 0.811278])


def test_the_more_confident_teacher_weighs_more():
    # H = 0 and 1, so the weights are 1 and 1/e.
    assert compute_entropy_ensemble(create_voxels(1.0), create_voxels(0.5))[0, 1].item() == pytest.approx(
        (math.e + 0.5) / (math.e + 1)
    )


# Voxel 0: the teachers agree, with ψ = 0.9, and a more confident student does not count.
# Voxels 1 to 3: they conflict. H = 0.0808 and 0.9710, so ψ = 0.8183 with H = 0.684, and their mean is 0.695.
# The student's H is below ψ's at 1 (0.286), above it at 2 (0.881), and below it with ψ's class at 3 (0.141).
TEACHERS = [create_voxels(0.9, 0.99, 0.99, 0.99), create_voxels(0.9, 0.4, 0.4, 0.4)]
STUDENT = create_voxels(0.001, 0.05, 0.3, 0.98)


@pytest.mark.parametrize(
    ("conflicts", "threshold", "expected"),
    [
        ("ccm", 0.81, [1, 0, 1, 1]),
        ("ccm", 0.82, [1, 0, None, 1]),
        ("ccm", 0.96, [None, None, None, 1]),
        ("entropy", 0.81, [1, 1, 1, 1]),
        ("entropy", 0.82, [1, None, None, None]),
        ("average", 0.69, [1, 1, 1, 1]),
        ("average", 0.70, [1, None, None, None]),
        ("drop", 0.0, [1, None, None, None]),
    ],
)
def test_each_conflict_rule(conflicts, threshold, expected):
    labels, kept = (tensor[0].tolist() for tensor in label_voxels(TEACHERS, STUDENT, conflicts, threshold))
    assert [label if keep else None for label, keep in zip(labels, kept, strict=True)] == expected


def test_the_student_is_compared_by_entropy_not_by_its_top_probability():
    # ψ = (0.45, 0.45, 0.1) has H = 1.369. The student's top probability is higher, but its H is 1.5.
    first, second, student = (
        torch.tensor(p).view(1, 3, 1) for p in ([0.5, 0.4, 0.1], [0.4, 0.5, 0.1], [0.25, 0.25, 0.5])
    )
    assert label_voxels([first, second], student, "ccm", 0)[0].item() != 2


def test_one_teacher_is_followed_wherever_it_reaches_the_threshold():
    labels, kept = label_voxels([create_voxels(0.75, 0.25, 0.7)], create_voxels(0.0, 1.0, 0.0), "ccm", 0.75)
    assert (labels.tolist(), kept.tolist()) == ([[1, 0, 1]], [[True, True, False]])


def test_a_class_with_no_kept_voxel_is_not_driven_to_zero():
    logits = (
        create_voxels(1e-3, 1e-3).log().requires_grad_()
    )  # Here Σp² is near ε, and the plain formula is at its steepest.
    segmentation_loss(logits, torch.tensor([[0, 0]]), torch.tensor([[True, True]]), "dice").backward()
    assert logits.grad.abs().max() < 1e-5


def test_the_unlabelled_losses_count_kept_voxels_only():
    logits, labels, kept = (
        create_voxels(0.8, 0.4, 0.1).log(),
        torch.tensor([[1, 0, 1]]),
        torch.tensor([[True, True, False]]),
    )
    entropy = -(math.log(0.8) + math.log(0.6)) / 2
    dice = 1 - (2 * 0.6 / (0.04 + 0.36 + 1) + 2 * 0.8 / (0.64 + 0.16 + 1)) / 2
    for kind, expected in {"ce": entropy, "dice": dice, "both": (entropy + dice) / 2}.items():
        assert segmentation_loss(logits, labels, kept, kind).item() == pytest.approx(expected, abs=1e-5)
        assert segmentation_loss(logits, labels, kept & False, kind).item() == 0
