"""Dice, Jaccard, 95HD and ASD of every class in one pair of masks."""

from collections.abc import Callable

import numpy as np
import torch

from benchmarks.speed import stock
from benchmarks.speed.bench import Bench, Timing
from benchmarks.speed.inputs import generate_label
from common.metrics.aggregation import score_case

CLOSE, SCATTERED = 0.02, 0.3
Spacing = tuple[float, ...] | None


def _generate_masks(bench: Bench, lumpiness: float) -> list[torch.Tensor]:
    pair = generate_label(bench.kind, 1, lumpiness), generate_label(bench.kind, 0)
    return [torch.from_numpy(np.ascontiguousarray(mask)).to(bench.device) for mask in pair]


def _time_action(bench: Bench, action: Callable[[], object]) -> Timing:
    return Timing(bench.time(action, at_least_seconds=1).seconds)


def time_semiseg(bench: Bench, lumpiness: float, spacing: Spacing) -> Timing:
    prediction, reference = _generate_masks(bench, lumpiness)
    return _time_action(bench, lambda: score_case("case", prediction, reference, range(1, bench.kind.classes), spacing))


def time_monai(bench: Bench, lumpiness: float, spacing: Spacing) -> Timing:
    (prediction, reference), values = _generate_masks(bench, lumpiness), range(1, bench.kind.classes)
    return _time_action(
        bench, lambda: [stock.compute_metrics(prediction == item, reference == item, spacing) for item in values]
    )


def time_medpy(bench: Bench, lumpiness: float, spacing: Spacing) -> Timing:
    from medpy.metric import binary  # The other rows run without it.

    prediction, reference = (mask.cpu().numpy() for mask in _generate_masks(bench, lumpiness))

    def scores(value: int) -> list[float]:
        pair = prediction == value, reference == value
        return [binary.dc(*pair), binary.jc(*pair), binary.hd95(*pair, spacing), binary.asd(*pair, spacing)]

    return _time_action(bench, lambda: list(map(scores, range(1, bench.kind.classes))))
