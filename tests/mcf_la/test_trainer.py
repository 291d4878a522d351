import copy

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import semiseg
from benchmarks.plain import PlainMCF
from common.data.batch import Batch
from tests.support import (
    TINY_SETTINGS,
    build_component,
    have_same_weights,
    read_case,
    read_json,
    write_case,
    write_dataset,
)


def make_trainer(**settings):
    return build_component("train#trainer", dataset_dir="unread", **TINY_SETTINGS | settings)


def make_batch(size=(16, 16), seed=0):
    images = torch.randn(4, 1, *size, generator=torch.Generator().manual_seed(seed))
    return Batch(images, (images[:2, 0] > 0.5).long())


def compute_losses(**settings):
    return make_trainer(**settings).losses(make_batch())


def test_steps_equal_those_of_the_plain_published_procedure():
    trainer = make_trainer(patch_size=[8, 8, 8], width=4, max_iterations=6)
    plain = PlainMCF([semiseg.VNet(width=4, levels=2), semiseg.ResVNet(width=4, levels=2)], max_iterations=6)
    for network, reference in zip(trainer.network.members, plain.subnets, strict=True):
        reference.load_state_dict(network.state_dict())
    teachers = set()
    for iteration in range(6):
        batch = make_batch((8, 8, 8), iteration)
        torch.manual_seed(iteration)
        trainer.state.iteration = iteration + 1
        terms = trainer.step(batch)
        torch.manual_seed(iteration)
        assert terms["loss"].item() == pytest.approx(plain.step(batch.images, batch.labels, iteration), rel=1e-4)
        teachers.add(terms["a_teaches"].item())
    assert teachers == {True, False}
    for network, reference in zip(trainer.network.members, plain.subnets, strict=True):
        torch.testing.assert_close(network.state_dict(), reference.state_dict(), rtol=1e-3, atol=1e-5)


def has_gradient(subnet):
    return any(parameter.grad is not None and parameter.grad.any() for parameter in subnet.parameters())


@pytest.mark.parametrize("student_index", [0, 1])
def test_the_teacher_gets_no_gradient_from_the_unlabelled_loss(student_index):
    trainer = make_trainer()
    subnets = trainer.network.members
    subnets[student_index].decoder.head.conv.bias.data = torch.tensor([6.0, -6.0])
    trainer.losses(make_batch())["unlabeled"].backward()
    assert has_gradient(subnets[student_index])
    assert not has_gradient(subnets[1 - student_index])


def test_a_tie_selects_the_second_subnet():
    trainer = make_trainer(dropout=0)
    trainer.network.members[1] = copy.deepcopy(trainer.network.members[0])
    assert not trainer.losses(make_batch())["a_teaches"]


def test_consistency_trains_both_subnets():
    trainer = make_trainer(use_consistency=True)
    trainer.losses(make_batch())["unlabeled"].backward()
    assert all(map(has_gradient, trainer.network.members))


@pytest.mark.parametrize(
    ("ablation", "changed"),
    [
        ({"use_cdr": False}, {"rectification"}),
        ({"rectification_loss": "ce"}, {"rectification"}),
        ({"rectification_weight": 0.3}, set()),
        ({"unlabeled_weight": 1}, set()),
        ({"temperature": 0.5}, {"unlabeled"}),
        ({"use_consistency": True}, {"unlabeled", "a_teaches"}),
    ],
)
def test_an_ablation_changes_only_the_expected_terms(ablation, changed):
    full, ablated = compute_losses(), compute_losses(**ablation)
    assert {name for name in full if full[name] != ablated.get(name)} == changed | {"loss"}


def test_without_dcplg_no_unlabelled_scan_is_read(train, data):
    (data / "c4" / "mri_norm2.h5").write_text("not a scan")
    assert have_same_weights(train(use_dcplg=False), train(use_unlabeled=False))


def test_scrambling_the_labels_of_unlabelled_cases_changes_no_weight(train, data, tmp_path):
    before = train(output_dir=tmp_path / "before")
    write_case(data, "c2", read_case(data, "c2")[0], 1 - read_case(data, "c2")[1])
    write_case(data, "c3", read_case(data, "c3")[0], read_case(data, "c3")[1][::-1] * 9.5)
    write_case(data, "c4", read_case(data, "c4")[0])
    after = train(output_dir=tmp_path / "after")
    assert have_same_weights(before, after)
    assert read_json(before / "settings.json")["identity"] == read_json(after / "settings.json")["identity"]

    write_case(data, "c2", read_case(data, "c2")[0][::-1])
    assert not have_same_weights(before, train(output_dir=tmp_path / "other image"))


@pytest.mark.parametrize(("size", "patch"), [((24, 20), [16, 16]), ((14, 12, 6), [8, 8, 8])])
def test_any_channels_and_classes_in_2d_and_3d(train, tmp_path, size, patch):
    data = write_dataset(tmp_path / "many", size, channels=3, label_values=(0, 2, 300))
    run = train(dataset_dir=data, patch_size=patch, in_channels=3, label_values=[0, 2, 300])
    assert list(read_json(run / "summary.json")["classes"]) == ["2", "300"]


def test_the_losses_read_no_value_on_the_host():
    """Fake tensors have no values, so any `.item()` or `if tensor` would raise."""
    trainer, batch = make_trainer(), make_batch()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        loss = trainer.losses(Batch(mode.from_tensor(batch.images), mode.from_tensor(batch.labels)))["loss"]
        loss.backward()
        with pytest.raises(RuntimeError):
            loss.item()
