"""Random periodic alternate updating: two EMA teachers, which are active in alternating periods."""

from bisect import bisect_right

import numpy as np


class TeacherSchedule:
    """Equation 5: the active teacher of each iteration. It follows from `seed`, so checkpoints need not store it.

    A period lasts 1 to `max_period` iterations if `is_random`, and otherwise exactly `max_period`.
    """

    def __init__(self, seed: int, max_period: int, is_random: bool) -> None:
        self._random = np.random.default_rng(seed)
        self._period_range = (1 if is_random else max_period, max_period + 1)
        self._period_starts = [0]

    def get_teacher_index(self, iteration: int) -> int:
        """Return 0 for the first teacher and 1 for the second, at an `iteration` counted from 0."""
        while self._period_starts[-1] <= iteration:
            self._period_starts.append(self._period_starts[-1] + int(self._random.integers(*self._period_range)))
        return (bisect_right(self._period_starts, iteration) - 1) % 2


def compute_ema_decay(iteration: int, warmup: int, max_decay: float) -> float:
    """Return 0 for the first `warmup` updates of a teacher, then that of a cumulative mean, up to `max_decay`."""
    update_count = iteration // 2 - warmup
    return min(max_decay, 1 - 1 / (update_count + 1)) if update_count > 0 else 0.0
