"""What `recipe: fast` adds to both methods."""

import numpy as np
import pytest
import torch
import yaml

import semiseg
from common.data.batch import Batch
from tests.support import (
    TINY_SETTINGS,
    build_component,
    copy_bundle,
    have_same_weights,
    read_json,
    signal_at_iteration,
    write_dataset,
    write_scans,
)

FAST = TINY_SETTINGS | {"recipe": "fast", "patch_size": [8, 8, 8], "width": 8, "coarsening": 1.5, "max_iterations": 10}
both_methods = pytest.mark.parametrize("name", ["admt_la", "mcf_la"])


class BatchRecorder:
    def __init__(self):
        self.batches = []

    def attach(self, trainer):
        losses = trainer.losses
        trainer.losses = lambda batch: self.batches.append(batch) or losses(batch)


@both_methods
def test_a_benchmark_bundle_warms_up_resumes_exactly_and_its_weights_store_their_plan(tmp_path, name):
    bundle, recorder = copy_bundle(tmp_path / "bundle", name), BatchRecorder()
    settings = FAST | {"dataset_dir": write_dataset(tmp_path / "data", size=(20, 18, 14))}
    with pytest.raises(SystemExit):
        semiseg.train(bundle, **settings, **signal_at_iteration(5))
    resumed = semiseg.train(bundle, **settings)
    straight = semiseg.train(bundle, **settings, output_dir=tmp_path / "straight", **{"train#handlers": [recorder]})
    assert have_same_weights(resumed, straight)
    assert [batch.num_unlabeled for batch in recorder.batches] == [0] * 3 + [2] * 7
    last = recorder.batches[-1]
    assert last.weak.shape == last.images[2:].shape
    assert not torch.allclose(last.weak, last.images[2:])

    summary = read_json(resumed / "summary.json")
    assert summary["training"]["minutes"] > 0
    scores = semiseg.evaluate(bundle, dataset_dir=settings["dataset_dir"], precision="float32")
    assert read_json(scores / "summary.json")["mean"] == summary["mean"]


@both_methods
def test_voxels_outside_the_prior_are_trained_as_background_whatever_the_teachers_predict(name):
    def compute_foreground_gradient(is_inside_prior):
        torch.manual_seed(0)
        trainer = build_component("train#trainer", bundle=name, dataset_dir="unread", **FAST)
        for network in (*trainer.network.members, *getattr(trainer, "teachers", {}).values()):
            network.decoder.head.conv.bias.data = torch.tensor([0.0, 3.0])
        images = torch.randn(4, 1, 8, 8, 8)
        batch = Batch(images, torch.ones(2, 8, 8, 8).long(), foreground_prior=torch.full((2, 8, 8, 8), is_inside_prior))
        biases = [member.decoder.head.conv.bias for member in trainer.network.members]
        return sum(gradient[1] for gradient in torch.autograd.grad(trainer.losses(batch)["unlabeled"], biases))

    assert compute_foreground_gradient(True) < 0 < compute_foreground_gradient(False)


def test_training_continues_with_the_recipe_of_the_weights_and_rejects_one_of_another_scale(tmp_path):
    bundle, data = copy_bundle(tmp_path / "bundle", "admt_acdc"), write_dataset(tmp_path / "data", size=(20, 18, 4))
    common = {"dataset_dir": data, "num_labeled": 2, "max_iterations": 2, "device": "cpu"}
    small = {"patch_size": [16, 16], "window_size": [16, 16], "levels": 2, "label_values": [0, 1]}
    weights = semiseg.train(bundle, **common, **small, recipe="fast") / "model.pt"
    assert read_json(semiseg.train(bundle, **common, weights=weights) / "settings.json")["recipe"] == "fast"
    with pytest.raises(semiseg.InputError, match=r"different patching from the weights' plan\. Use 'fast'"):
        semiseg.train(bundle, **common, weights=weights, recipe="paper")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "directory", "labels"), [("admt_la", "LA", 8), ("admt_acdc", "ACDC", 7)])
def test_the_benchmark_bundles_hold_the_planners_values(real_data, tmp_path, monkeypatch, name, directory, labels):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    bundle = semiseg.new(tmp_path / "bundle", real_data / directory, num_labeled=labels, max_minutes=60)
    planned = yaml.safe_load((bundle / "configs/train.yaml").read_text(encoding="utf-8"))["recipes"]["fast"]
    recipes = yaml.safe_load((copy_bundle(tmp_path / "b", name) / "configs/train.yaml").read_text("utf-8"))["recipes"]
    shipped = recipes["paper"] | recipes["fast"]
    differing = {key for key, value in planned.items() if shipped.get(key) != value}
    # The bundles keep the step with which the shipped weights were trained.
    step_keys = {"warmup_iterations"} | ({"teachers", "paste_share", "paste_source"} if directory == "ACDC" else set())
    assert differing - {"max_minutes", "largest_component"} == step_keys
    # The benchmarks' structures are known to be connected, which the planner leaves to the evidence.
    assert (planned["largest_component"], shipped["largest_component"]) == ("auto", "joint" if labels == 7 else True)
    assert all(shipped[key] is None or key in planned or key == "patching" for key in recipes["fast"])


@pytest.mark.parametrize(
    ("size", "thickness", "minutes", "values"),
    [
        pytest.param((20, 18, 12), 1, 20, (0.998, 0.3), id="small volumes"),
        pytest.param((20, 18, 12), 5, 20, (0.98, 1), id="slices"),
        pytest.param((80, 80, 80), 1, 20, (0.98, 1), id="large volumes"),
        pytest.param((80, 80, 80), 1, 1000, (0.98, 1), id="large volumes in one patch"),
    ],
)
def test_the_ema_decay_is_high_only_on_small_volumes(tmp_path, monkeypatch, size, thickness, minutes, values):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    scans = write_scans(tmp_path / "scans", 1, 2, size, np.diag([1, 1, thickness, 1]))
    bundle = semiseg.new(tmp_path / "bundle", scans, max_minutes=minutes)
    settings = build_component("settings", bundle=bundle, dataset_dir=str(scans))
    assert (settings.ema_decay, settings.unlabeled_weight) == values
