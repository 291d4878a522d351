"""Other methods, networks and transforms, with no change to the source."""

import json

import pytest
import torch

import semiseg
from semiseg.bundle.rendering import get_bundle_values, render_bundle
from tests.support import (
    BUNDLES,
    ROOT,
    TINY_SETTINGS,
    build_component,
    copy_bundle,
    have_same_weights,
    read_json,
    signal_at_iteration,
)

SEGRESNET = {
    "networks": ["custom"],
    "network_def#custom_networks": [
        {"_target_": "SegResNet", "spatial_dims": 2, "blocks_down": [1, 1], "blocks_up": [1]}
    ],
}
NOISE = {
    "train#augmentation#transforms#0#paper#transforms#0": {"_target_": "RandGaussianNoised", "keys": "image", "prob": 1}
}
CPS = {"train#trainer#_target_": "examples.cps.CPSTrainer", "networks": ["vnet", "vnet"], "cross_weight": 1}


@pytest.mark.parametrize(
    ("name", "change"), [("admt_la", SEGRESNET), ("admt_la", CPS), ("mcf_la", CPS), ("admt_la", NOISE)]
)
def test_it_trains_resumes_and_evaluates(tmp_path, data, name, change):
    bundle = copy_bundle(tmp_path / "bundle", name)
    settings = TINY_SETTINGS | {"dataset_dir": data} | change
    with pytest.raises(SystemExit):
        semiseg.train(bundle, **settings, **signal_at_iteration(2))
    resumed = semiseg.train(bundle, **settings)
    assert have_same_weights(resumed, semiseg.train(bundle, **settings, output_dir=tmp_path / "straight"))
    scores = semiseg.evaluate(bundle, dataset_dir=data, precision="float32", **(change if change is SEGRESNET else {}))
    assert read_json(scores / "summary.json")["mean"] == read_json(resumed / "summary.json")["mean"]


def test_a_new_methods_settings_are_checked_and_the_old_ones_are_gone(train):
    assert not have_same_weights(train(**CPS), train(**CPS | {"cross_weight": 0}))
    for invalid, message in ({"cross_weight": -1}, "cross_weight: should be"), ({"use_cdr": False}, "use_cdr: "):
        with pytest.raises(semiseg.InputError, match=message):
            train(**CPS | invalid)
    with pytest.raises(semiseg.InputError, match=r"cps\.Typo is not an importable subclass"):
        train(**{"train#trainer#_target_": "cps.Typo"})


def test_the_example_applies_the_foreground_prior():
    trainer = build_component("train#trainer", dataset_dir="unread", **TINY_SETTINGS | CPS)
    heads = [member.decoder.head.conv for member in trainer.network.members]
    for head in heads:  # Both networks predict foreground at every voxel.
        head.weight.data.zero_()
        head.bias.data = torch.tensor([0.0, 3.0])
    biases = [head.bias for head in heads]

    def compute_foreground_gradients(is_inside_prior):
        prior = torch.full((2, 16, 16), is_inside_prior)
        batch = semiseg.Batch(torch.randn(4, 1, 16, 16), torch.ones(2, 16, 16).long(), foreground_prior=prior)
        return [gradient[1] for gradient in torch.autograd.grad(trainer.losses(batch)["cross"], biases)]

    assert max(compute_foreground_gradients(True)) < 0 < min(compute_foreground_gradients(False))


def test_the_guide_shows_the_example_that_is_tested():
    example = (ROOT / "examples" / "cps.py").read_text(encoding="utf-8")
    assert example in (ROOT / "docs" / "how-to" / "extending.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["mcf_la", "mcf_pancreas", "admt_acdc", "admt_la", "admt_pancreas"])
def test_the_committed_bundles_are_the_rendered_ones(name):
    files = render_bundle(get_bundle_values(name))
    assert {path: (BUNDLES / name / path).read_text(encoding="utf-8") for path in files} == files, "Run make bundles"
    assert json.loads(files["configs/metadata.json"])["network_data_format"]["outputs"]["pred"]["channel_def"]["1"]


def test_copy_rejects_a_non_empty_directory_and_an_unknown_name(tmp_path, data):
    with pytest.raises(semiseg.InputError, match="not an empty directory"):
        semiseg.copy_bundle("mcf_la", data)
    with pytest.raises(semiseg.InputError, match="There are mcf_la"):
        semiseg.copy_bundle("mcf", tmp_path / "new")
