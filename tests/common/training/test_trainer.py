import itertools
import math
import sys
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import semiseg
from common.training.handlers.validation import is_validation_due
from semiseg import InputError
from tests.support import (
    AtIteration,
    have_same_weights,
    load_stored,
    read_json,
    signal_at_iteration,
    write_case,
    write_list,
)


def read_scalars(run, tag):
    return {event.step: event.value for event in EventAccumulator(str(run)).Reload().Scalars(tag)}


@pytest.mark.parametrize(
    ("total", "expected"), [(1, [1]), (199, [199]), (300, [100, 200, 300]), (350, [100, 200, 350])]
)
def test_validation_runs_100_iterations_apart_and_at_the_end(total, expected):
    assert [iteration for iteration in range(total + 1) if is_validation_due(iteration, total, 100)] == expected


def test_tensorboard_has_every_step_and_the_validation(train, capsys):
    run = train(num_validation=1)
    assert list(read_scalars(run, "train/loss")) == [1, 2, 3, 4]
    assert list(read_scalars(run, "validation/dice")) == [4]
    assert "4/4 [" in capsys.readouterr().err


def test_the_best_validation_chooses_the_model_across_a_resume(train, tmp_path):
    def corrupt_bias(trainer):
        for member in trainer.network.members:
            member.decoder.head.conv.bias.data = torch.tensor([1e3, -1e3])

    settings = {"num_validation": 1, "max_iterations": 200, "validation_interval": 100, "output_dir": tmp_path / "run"}
    settings |= {"width": 4, "learning_rate": 0.1, "dropout": 0, "use_unlabeled": False}  # Sure to learn something.
    with pytest.raises(SystemExit):
        train(**settings, **signal_at_iteration(190))
    run = train(**settings, **{"train#handlers": [AtIteration(199, corrupt_bias)]})
    assert load_stored(run / "model.pt")["provenance"]["iteration"] == 100
    assert read_json(run / "summary.json")["mean"]["dice"] > 0


@pytest.mark.parametrize(("checkpoint_seconds", "message"), [(0, "finite at iteration 3"), (300, "nan at iteration 4")])
def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(
    train, tmp_path, checkpoint_seconds, message
):
    def inject_nan(trainer):
        next(trainer.network.parameters()).data.fill_(math.nan)

    settings = {"output_dir": tmp_path / "run", "max_iterations": 6, "checkpoint_seconds": checkpoint_seconds}
    with pytest.raises(SystemExit):
        train(**settings, **signal_at_iteration(2))
    with pytest.raises(InputError, match=message):
        train(**settings, **{"train#handlers": [AtIteration(3, inject_nan)]})
    assert load_stored(tmp_path / "run" / "checkpoint.pt")["provenance"]["iteration"] == 2
    assert not (tmp_path / "run" / "model.pt").exists()
    assert have_same_weights(train(**settings), train(max_iterations=6))


def test_minutes_become_iterations_once(train, tmp_path, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr("common.training.trainer.time.perf_counter", lambda: 6.0 * next(ticks))
    settings = {"max_iterations": None, "max_minutes": 1, "output_dir": tmp_path / "run"}
    with pytest.raises(SystemExit):
        train(**settings, **signal_at_iteration(1))
    monkeypatch.undo()
    iterations = read_json(tmp_path / "run" / "settings.json")["iterations"]
    assert 1 < iterations < 10
    # The steps that were timed leave no trace, and the resumed run is not timed again.
    assert have_same_weights(train(**settings), train(max_iterations=iterations))


def test_explicit_iterations_override_minutes(train):
    assert load_stored(train(max_iterations=1, max_minutes=5) / "model.pt")["provenance"]["iteration"] == 1


def test_bfloat16_trains_and_stores_float32(train):
    run = train(precision="bfloat16")
    assert read_json(run / "summary.json")["precision"] == "bfloat16"
    assert {tensor.dtype for tensor in load_stored(run / "model.pt")["model"].values()} == {torch.float32, torch.int64}


def test_a_custom_network_and_transform_train_resume_and_evaluate(train, bundle, data, tmp_path):
    network = {
        "network_def#custom_networks": [
            {"_target_": "SegResNet", "spatial_dims": 2, "blocks_down": [1, 1], "blocks_up": [1]}
        ]
    }
    flip = {"_target_": "RandFlipd", "keys": ["image", "label"], "prob": 0.5, "allow_missing_keys": True}
    crop = {"_target_": "semiseg.RandPatchd", "keys": ["image", "label"], "patch_size": [16, 16]}
    settings = network | {"networks": ["vnet", "custom"], "train#augmentation#transforms": [crop, flip]}
    with pytest.raises(SystemExit):
        train(**settings, **signal_at_iteration(2))
    run = train(**settings)
    assert have_same_weights(run, train(**settings, output_dir=tmp_path / "straight"))
    scores = semiseg.evaluate(bundle, dataset_dir=data, precision="float32", device="cpu", **network)
    assert read_json(scores / "summary.json")["mean"] == read_json(run / "summary.json")["mean"]
    with pytest.raises(InputError, match=r"custom_networks: expected 1 for networks .*, got 0"):
        semiseg.evaluate(bundle, dataset_dir=data)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_run_resumes_exactly(train, tmp_path):
    settings = {"device": "cuda", "precision": None}
    with pytest.raises(SystemExit):
        train(**settings, **signal_at_iteration(2))
    assert have_same_weights(train(**settings), train(**settings, output_dir=tmp_path / "straight"))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems release mapped pages automatically")
@pytest.mark.slow
def test_scans_past_their_budget_leave_memory_and_change_no_weight(train, tmp_path):
    data, scan_bytes = tmp_path / "large", 4 * 256 * 256
    for index in range(24):
        image = np.random.default_rng(index).normal(size=(256, 256))
        write_case(data, f"c{index}", image, (image > 1).astype(np.uint8))
    write_list(data / "train.list", " ".join(f"c{index}" for index in range(24)))

    def count_resident_scans(name, **settings):
        def record_resident_bytes(_):
            sizes.append(
                sum(mapping.rss for mapping in psutil.Process().memory_maps() if f"{name}-cache" in mapping.path)
            )

        sizes, directories = [], {"output_dir": tmp_path / name, "cache_dir": tmp_path / f"{name}-cache"}
        handlers = {"train#handlers": [AtIteration(iteration, record_resident_bytes) for iteration in (10, 11)]}
        train(dataset_dir=data, max_iterations=11, patch_size=[256, 256], **directories, **settings, **handlers)
        return max(sizes) / scan_bytes

    # A step reads four scans on top of the budget, and two of them have labels.
    assert count_resident_scans("limited", scan_memory_gb=4 * scan_bytes / 1e9) < 10 < 20 < count_resident_scans("free")
    assert have_same_weights(tmp_path / "limited", tmp_path / "free")


def test_training_keeps_the_users_cudnn_precision_and_restores_the_other_flags(train, monkeypatch, request):
    cudnn, seen = torch.backends.cudnn, []
    request.addfinalizer(partial(setattr, cudnn.conv, "fp32_precision", cudnn.conv.fp32_precision))
    cudnn.conv.fp32_precision = "ieee"
    monkeypatch.setattr(cudnn, "benchmark", True)
    record_flags = AtIteration(
        1, lambda _: seen.extend([cudnn.conv.fp32_precision, cudnn.deterministic, cudnn.benchmark])
    )
    train(**{"train#handlers": [record_flags]})
    assert seen == ["ieee", True, False]
    assert (cudnn.conv.fp32_precision, cudnn.deterministic, cudnn.benchmark) == ("ieee", False, True)
