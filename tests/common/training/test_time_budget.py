"""`max_minutes`, on a simulated clock."""

import time
from itertools import pairwise
from types import SimpleNamespace

import pytest

from common.training.handlers.timer import TrainingTimer
from common.training.time_budget import TimeBudget
from tests.support import TINY_SETTINGS, build_component, load_stored, read_json

WARMUP_SECONDS, FULL_SECONDS = 1, 3


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(time, "monotonic", lambda: clock.seconds)
    return clock


def create_budget(has_unlabeled=True, total_voxels=0, warmup_iterations=0):
    settings = {"dataset_dir": ".", "max_iterations": None, "max_minutes": 20, "warmup_share": 0.25}
    settings["warmup_iterations"] = warmup_iterations
    trainer = build_component("train#trainer", **TINY_SETTINGS | settings | {"train#handlers": []})
    trainer.measure_step_seconds = lambda get_seconds, _: get_seconds(0)
    loader = SimpleNamespace(unlabeled=SimpleNamespace(cases=["case"] * has_unlabeled))
    estimator = SimpleNamespace(loader=loader, voxels_per_step=2 * 16**2, estimate_total_voxels=lambda _: total_voxels)
    budget = TimeBudget(trainer, TrainingTimer())
    trainer.max_iterations = budget.estimate_iteration_count(
        lambda _, with_unlabeled=True: FULL_SECONDS if with_unlabeled else WARMUP_SECONDS, estimator
    )
    return budget


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize(("arguments", "step_seconds"), [((False,), 1), ((True,), 2.5), ((True, 1e12), 2.5 + 0.35)])
def test_the_estimate_allows_for_both_kinds_of_step_and_for_foreground_estimation(arguments, step_seconds):
    assert create_budget(*arguments).trainer.max_iterations == pytest.approx(1200 / step_seconds, abs=1)


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize(("warmup_iterations", "expected"), [(100, (120, 360)), (600, (600, 200)), (5000, (900, 100))])
def test_the_warmup_lasts_warmup_iterations_within_its_limits(warmup_iterations, expected):
    trainer = create_budget(warmup_iterations=warmup_iterations).trainer
    full_count = sum(map(trainer.is_past_warmup, range(trainer.max_iterations)))
    assert (trainer.max_iterations - full_count, full_count) == pytest.approx(expected, abs=1)


@pytest.mark.parametrize(("start_seconds", "slowdown"), [(0, 1), (100, 3), (600, 3), (1100, 3), (300, 0.4), (900, 0.5)])
def test_a_run_ends_on_time_with_continuous_schedules_when_its_speed_changes(clock, start_seconds, slowdown):
    budget, progress = create_budget(), []
    trainer, estimate = budget.trainer, budget.trainer.max_iterations

    def step(has_unlabeled):
        progress.append(trainer.progress)
        seconds = FULL_SECONDS if has_unlabeled else WARMUP_SECONDS
        clock.seconds += seconds * (slowdown if clock.seconds >= start_seconds else 1)
        return {"loss": trainer.optimizer.param_groups[0]["params"][0].new_zeros(())}

    trainer.step = step
    budget.attach()
    trainer.fit(trainer.is_past_warmup)
    assert clock.seconds == pytest.approx(1200, rel=0.05)
    assert len(progress) == trainer.max_iterations
    assert (trainer.max_iterations == estimate) == (slowdown == 1)
    assert all(0 < later - earlier < 0.06 for earlier, later in pairwise([*progress, 1]))


def test_a_resumed_run_keeps_its_corrected_length(train, tmp_path, clock, monkeypatch):
    monkeypatch.setattr("semiseg.SemiSupervisedTrainer.measure_step_seconds", lambda *_: 0.5)

    def advance_clock(item):
        clock.seconds += 0.5  # For each of 4 samples, so that steps are 4 times as slow as estimated.
        return item

    crop = {"_target_": "semiseg.RandPatchd", "keys": ["image", "label"], "patch_size": [16, 16]}
    settings = {"max_iterations": None, "max_minutes": 1, "train#augmentation#transforms": [crop, advance_clock]}
    run = train(**settings, pause_at=20)
    assert read_json(run / "settings.json")["iterations"] == 120
    assert load_stored(run / "checkpoint.pt")["training"]["time_budget"]["length"]["max_iterations"] == 30
    train(**settings)
    assert (
        read_json(run / "settings.json")["iterations"] == load_stored(run / "model.pt")["provenance"]["iteration"] == 30
    )
