"""Confidence intervals over patients, whose scores are independent where their scans' are not."""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit  # scipy.stats has the same quantile, and is far slower to import.

MIN_PATIENTS = 5


def compute_mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Return the 95% t interval of the mean of `values`, one per patient, or None if there are too few."""
    if len(values) < MIN_PATIENTS:
        return None
    mean = float(np.mean(values))
    margin = float(stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) / np.sqrt(len(values)))
    return mean - margin, mean + margin
