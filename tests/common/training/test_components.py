"""The components that methods have in common."""

import pytest
import torch
from torch import nn

import semiseg
from semiseg import Batch, CopyPaste, apply_foreground_prior, compute_pseudo_labels, update_teacher
from tests.support import TINY_SETTINGS, build_component, have_same_weights, read_json

FOREGROUND = torch.tensor([[0.9, 0.6, 0.25, 0.6]])
PROBABILITIES = torch.stack([1 - FOREGROUND, FOREGROUND], dim=1)
PRIOR = torch.tensor([[False, True, True, False]])


def create_batch(**fields):
    return Batch(torch.zeros(2, 1, 4), torch.zeros(1, 4).long(), **fields)


def test_pseudo_labels_are_the_arg_max_and_are_masked_below_the_threshold():
    labels, mask = compute_pseudo_labels(PROBABILITIES, create_batch(), 0.75)
    assert (labels.tolist(), mask.tolist()) == ([[1, 1, 0, 1]], [[True, False, True, False]])


def test_outside_the_prior_pseudo_labels_are_background_at_any_confidence():
    labels, mask = compute_pseudo_labels(PROBABILITIES, create_batch(foreground_prior=PRIOR), 0.75)
    assert (labels.tolist(), mask.tolist()) == ([[0, 1, 0, 0]], [[True, False, True, True]])


def test_voxels_outside_the_weak_view_are_masked_only_with_from_weak():
    batch = create_batch(sampling_grid=torch.tensor([[[-1.5], [0.0], [0.9], [1.5]]]))
    assert compute_pseudo_labels(PROBABILITIES, batch, from_weak=True)[1].tolist() == [[False, True, True, False]]
    assert compute_pseudo_labels(PROBABILITIES, batch)[1].all()


def test_the_prior_is_mixed_like_the_images():
    batch = create_batch(foreground_prior=torch.tensor([[True] * 4, [False] * 4]))
    mix = CopyPaste(torch.tensor([1, 0]), torch.tensor([[True, False, False, False]] * 2))
    labels, _ = compute_pseudo_labels(PROBABILITIES.expand(2, -1, -1), batch, mix=mix)
    assert labels.tolist() == [[0, 1, 0, 1], [1, 0, 0, 0]]


def test_soft_targets_are_one_hot_background_outside_the_prior():
    expected = torch.tensor([[[1, 0.4, 0.75, 1], [0, 0.6, 0.25, 0]]])
    torch.testing.assert_close(apply_foreground_prior(PROBABILITIES, PRIOR), expected)
    assert apply_foreground_prior(PROBABILITIES, None) is PROBABILITIES


@pytest.mark.parametrize(("decay", "expected"), [(0, 5), (0.75, 2), (1, 1)])
def test_update_teacher_averages_parameters_and_batch_norm_statistics(decay, expected):
    teacher, student = nn.BatchNorm1d(1), nn.BatchNorm1d(1)
    for network, value in (teacher, 1), (student, 5):
        for tensor in network.state_dict().values():
            tensor.fill_(value)
    update_teacher(teacher, student, decay)
    state = {name: tensor.item() for name, tensor in teacher.state_dict().items()}
    assert state.pop("num_batches_tracked") == 1
    assert state == dict.fromkeys(["weight", "bias", "running_mean", "running_var"], expected)
    assert {tensor.item() for tensor in student.state_dict().values()} == {5}


@pytest.mark.parametrize("from_weights", [False, True])
def test_a_teacher_is_frozen_checkpointed_and_reinitialised_unless_the_run_starts_from_weights(train, from_weights):
    settings = {"weights": train() / "model.pt"} if from_weights else {}
    trainer = build_component("train#trainer", dataset_dir="unread", **TINY_SETTINGS | settings)
    student = trainer.network.members[0]
    teacher = trainer.create_teacher(student, "average")
    assert trainer.checkpointed["teachers"]["average"] is teacher
    assert not any(parameter.requires_grad for parameter in teacher.parameters())
    assert all(parameter.requires_grad for parameter in student.parameters())
    assert all(map(torch.equal, teacher.parameters(), student.parameters(), strict=True)) == from_weights


class WrappedOutputNetwork(nn.Conv2d):
    """Returns its logits in a `container`, beside an auxiliary output."""

    def __init__(self, container):
        super().__init__(1, 2, 3, padding=1)
        self.container = container

    def forward(self, images):
        logits = super().forward(images)
        return {"tensor": logits, "tuple": (logits, images), "dict": {"aux": images, "out": logits}}[self.container]


@pytest.mark.parametrize("container", ["tuple", "dict"])
def test_a_network_may_return_a_tuple_or_a_dictionary(bundle, data, container):
    def train_network(name):
        networks = [{"_target_": f"{__name__}.WrappedOutputNetwork", "container": name}] * 2
        settings = {"networks": ["custom", "custom"], "network_def#custom_networks": networks}
        return semiseg.train(bundle, dataset_dir=data, **TINY_SETTINGS | settings)

    run, expected = train_network(container), train_network("tensor")
    assert run != expected
    assert have_same_weights(run, expected)
    assert read_json(run / "summary.json")["mean"] == read_json(expected / "summary.json")["mean"]
