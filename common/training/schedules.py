"""Schedules as functions of training progress from 0 to 1, so that they scale with the length of a run."""

import math
from collections.abc import Sequence


class StepDecay:
    """A learning-rate factor that drops at each milestone.

    Args:
        milestones: Iterations of a reference run. They scale with the actual number of iterations.
        out_of: The length of that reference run.
        drop: The factor that each milestone applies.
    """

    def __init__(self, milestones: Sequence[int], out_of: int, drop: float = 0.1) -> None:
        self.fractions = [milestone / out_of for milestone in milestones]
        self.drop = float(drop)

    def __call__(self, progress: float) -> float:
        return self.drop ** sum(progress >= fraction for fraction in self.fractions)


class PolynomialDecay:
    """The learning-rate factor (1 − progress)^power.

    Args:
        power: The exponent.
    """

    def __init__(self, power: float = 0.9) -> None:
        self.power = float(power)

    def __call__(self, progress: float) -> float:
        return (1 - progress) ** self.power


def gaussian_ramp(progress: float, end: float = 1.0) -> float:
    """Return the ramp-up weight exp(−5 (1 − progress / end)²).

    Args:
        progress: The completed fraction of training.
        end: The progress from which the weight is 1.
    """
    return math.exp(-5 * (1 - progress / end) ** 2) if progress < end else 1.0
