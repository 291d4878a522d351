"""Training curves, plotted from a run's TensorBoard events."""

import io
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator

from common.reports.overlays import encode_data_uri

_VALIDATION_TAG, _LOSS_TAG = "validation/dice", "train/loss"
_MAX_POINTS = 150


def read_curves(events_dir: Path) -> dict[str, dict[int, float]]:
    """Read each tag's value by iteration. A resumed run replaces all values from its first iteration on."""
    series = []
    # Given a directory, EventAccumulator orders the files by name, whose timestamp has only whole seconds.
    for path in events_dir.glob("events.out.tfevents.*"):
        accumulator = EventAccumulator(str(path), size_guidance={SCALARS: 0}).Reload()  # 0 disables subsampling.
        series += [(tag, events) for tag in accumulator.Tags()[SCALARS] if (events := accumulator.Scalars(tag))]
    curves: dict[str, dict[int, float]] = {}
    for tag, events in sorted(series, key=lambda item: item[1][0].wall_time):
        earlier = {step: value for step, value in curves.get(tag, {}).items() if step < events[0].step}
        curves[tag] = earlier | {event.step: event.value for event in events}
    return curves


def draw_curves(events_dir: Path) -> dict[str, str]:
    """Return a data URI by title. The page shows the titles, because Matplotlib would parse `$x$` as a formula."""
    curves = read_curves(events_dir)
    last_iteration = max(map(max, curves.values()), default=0)
    tags = sorted(curves, key=lambda tag: (tag != _VALIDATION_TAG, tag != _LOSS_TAG))
    titles = {tag: "validation Dice" if tag == _VALIDATION_TAG else tag.removeprefix("train/") for tag in tags}
    return {title: _plot_curve(curves[tag], last_iteration) for tag, title in titles.items()}


def _plot_curve(curve: dict[int, float], last_iteration: int) -> str:
    points = np.array(sorted(curve.items()))
    figure = Figure(figsize=(3.2, 1.9), dpi=200)
    figure.subplots_adjust(left=0.17, right=0.94, bottom=0.23, top=0.92)
    axes = figure.add_subplot()
    means = np.array([chunk.mean(axis=0) for chunk in np.array_split(points, min(len(points), _MAX_POINTS))])
    axes.plot(*means.T, color="#1f5fa8", linewidth=1.2, marker="o" if len(means) <= 40 else "", markersize=2.5)
    axes.set_xlim(0, 1.02 * max(last_iteration, 1))
    axes.set_xlabel("Iteration", fontsize=8)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.tick_params(labelsize=8)
    axes.grid(color="#e6e8eb")
    axes.spines[["top", "right"]].set_visible(False)
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi="figure", metadata={"Software": None})
    return encode_data_uri(content.getvalue(), "png")
