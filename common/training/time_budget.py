"""Ending a run after `max_minutes`."""

import logging
import math
import sys
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

from ignite.engine import Events

from common.data.batch import Batch
from common.runtime import distributed
from common.training.handlers.foreground import ForegroundEstimator
from common.training.handlers.timer import TrainingTimer
from common.training.trainer import SemiSupervisedTrainer

TIMING_SECONDS = 12.0
# The time to predict a voxel, relative to the time to train on one.
PREDICTION_COST = 0.35
# A run checks its speed this many times, and averages it over this many checks.
CHECK_COUNT, AVERAGED_CHECK_COUNT = 200, 16
# The length is corrected if the projected end is further from `max_minutes` than this fraction and this many seconds.
TOLERANCE, MIN_TOLERANCE_SECONDS = 0.03, 2.0

logger = logging.getLogger("semiseg")


class TimeBudget:
    """Converts `max_minutes` to iterations, and corrects their number if the speed changes during the run.

    Args:
        trainer: The trainer whose length is set.
        timer: The training time so far, over all resumptions.
    """

    def __init__(self, trainer: SemiSupervisedTrainer[Any], timer: TrainingTimer) -> None:
        self.trainer, self.timer = trainer, timer
        self.warmup_cost = 1.0  # The time of a warm-up step, relative to the mean time of a later step.
        self._step_seconds: deque[float] = deque(maxlen=AVERAGED_CHECK_COUNT)  # As if after the warm-up.
        self._last_check: tuple[int, float] | None = None

    def estimate_iteration_count(self, batches: Callable[..., Batch], estimator: ForegroundEstimator) -> int:
        """Time steps on labelled-only and on full `batches`, and reserve time for the predictions of `estimator`."""
        trainer, settings, has_unlabeled = self.trainer, self.trainer.settings, bool(estimator.loader.unlabeled.cases)
        timing_seconds = min(TIMING_SECONDS, 60 * settings.max_minutes / 20) / (1 + has_unlabeled)
        warmup_seconds = trainer.measure_step_seconds(partial(batches, with_unlabeled=False), timing_seconds)
        full_seconds = trainer.measure_step_seconds(batches, timing_seconds) if has_unlabeled else warmup_seconds
        voxel_seconds = (
            PREDICTION_COST * warmup_seconds / (settings.labeled_batch_size * math.prod(settings.plan.patch_size))
        )
        seconds = self._get_remaining_seconds()

        def estimate_step_seconds(count: int) -> float:
            share = settings.get_warmup_share(count)
            return share * warmup_seconds + (1 - share) * full_seconds

        def estimate_run_seconds(count: int) -> float:
            # Estimation is limited by its voxel budget or by its total demand, whichever is lower.
            voxels = min(count * estimator.voxels_per_step, estimator.estimate_total_voxels(count))
            return count * estimate_step_seconds(count) + voxels * voxel_seconds

        count = bisect_right(range(1, sys.maxsize), seconds, key=estimate_run_seconds)
        (iterations,) = distributed.all_reduce_max(max(count, 1))
        step_seconds = estimate_step_seconds(iterations)
        estimation_seconds = max(seconds / iterations - step_seconds, 0) / (1 - settings.get_warmup_share(iterations))
        self.warmup_cost = warmup_seconds / (full_seconds + estimation_seconds)
        logger.info("At %.3g s a step, %g minutes are %d iterations.", step_seconds, settings.max_minutes, iterations)
        return iterations

    def attach(self) -> None:
        """Attach this before the handlers that act on the last iteration."""
        self.trainer.checkpointed["time_budget"] = self
        self.trainer.add_event_handler(Events.ITERATION_COMPLETED, self._check_speed)

    def state_dict(self) -> dict[str, Any]:
        length = {name: getattr(self.trainer, name) for name in ("max_iterations", "schedule_origin")}
        return {"warmup_cost": self.warmup_cost, "length": length}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.warmup_cost = state_dict.get("warmup_cost", self.warmup_cost)
        vars(self.trainer).update(state_dict.get("length", {}))

    def _get_remaining_seconds(self) -> float:
        return 60 * (self.trainer.settings.max_minutes - self.timer.state_dict()["minutes"])

    def _check_speed(self) -> None:
        trainer, step = self.trainer, self.trainer.state.iteration
        if step % math.ceil(trainer.max_iterations / CHECK_COUNT) or step >= trainer.max_iterations:
            return
        previous, self._last_check = self._last_check, (step, time.monotonic())
        if previous:
            cost = 1 if trainer.is_past_warmup(step - 1) else self.warmup_cost
            self._step_seconds.append((self._last_check[1] - previous[1]) / (step - previous[0]) / cost)
            iterations = distributed.run_on_main_process(self._project_length)(step)
            if iterations != trainer.max_iterations:
                if trainer.schedule_origin == (0, 0.0):
                    logger.info("The speed has changed, so the number of iterations now follows it.")
                trainer.set_length(iterations)

    def _project_length(self, step: int) -> int:
        """Return the length that fits the remaining time after `step`, or the present one if that is close enough."""
        trainer, settings, seconds = self.trainer, self.trainer.settings, self._get_remaining_seconds()
        progress = trainer.get_progress(step)
        warmup_fraction = max(settings.get_warmup_share(trainer.max_iterations) - progress, 0) / (1 - progress)
        step_seconds = fmean(self._step_seconds) * (1 - warmup_fraction * (1 - self.warmup_cost))
        deviation = abs((trainer.max_iterations - step) * step_seconds - seconds)
        is_on_time = deviation <= max(TOLERANCE * 60 * settings.max_minutes, MIN_TOLERANCE_SECONDS)
        if is_on_time or (len(self._step_seconds) < AVERAGED_CHECK_COUNT // 2 and seconds > 0):
            return trainer.max_iterations
        return step + max(int(seconds / step_seconds), 1)
