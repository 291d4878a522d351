"""`report.html`: a model's metrics on held-out cases, with overlays, training curves and settings."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from common.datasets.published.reported_scores import CAVEATS, find_reported_scores
from common.metrics.aggregation import ClassMetrics, Summary
from common.metrics.intervals import MIN_PATIENTS, compute_mean_interval
from common.reports.curves import draw_curves
from common.reports.methods_paragraph import create_methods_paragraph
from common.reports.overlays import OverlayInput, draw_overlay
from common.reports.rendering import render_page

_HIDDEN_SETTINGS = {"plan", "components", "cases", "bundle_root", "weights"}
_OVERLAY_HEIGHT = 334  # Three planes fill the page.


def render_report(
    rows: Sequence[ClassMetrics],
    summary: Summary,
    settings: Mapping[str, Any],
    load_case: Callable[[str], OverlayInput],
    events_dir: Path | None,
) -> str:
    """Render report.html from the metrics in `rows` and `summary`, and the run's `settings`.

    `load_case` returns a case by name, and is called for at most three. An evaluation has no `events_dir`.
    """
    classes = {int(value): scores for value, scores in summary["classes"].items()}
    label_values = [value for value in settings["plan"]["label_values"] if value]
    class_names = {value: classes.get(value, {}).get("name") or "" for value in (*label_values, *classes)}
    cases = _group_worst_first(rows)
    benchmark = summary.get("benchmark")
    is_baseline = summary.get("labels_only", settings.get("use_unlabeled") is False)
    method = "Labels only" if is_baseline else summary.get("method") or "Scores"
    return render_page(
        "report.html",
        title=" on ".join(filter(None, [method, benchmark and benchmark["dataset"]])),
        summary=summary,
        is_baseline=is_baseline,
        methods=create_methods_paragraph(summary, settings) if "versions" in summary else None,
        interval=compute_dice_interval(rows),
        num_patients=len(set(map(_get_patient, rows))),
        min_patients=MIN_PATIENTS,
        classes=classes,
        class_names=class_names,
        class_intervals={
            value: compute_dice_interval([row for row in rows if row.label_value == value]) for value in classes
        },
        cases=cases,
        examples=[
            (rank, _compute_mean_dice(cases[name]), draw_overlay(load_case(name), list(class_names), _OVERLAY_HEIGHT))
            for rank, name in _select_examples(list(cases)).items()
        ],
        published=find_reported_scores(benchmark, settings.get("num_labeled"), summary.get("protocol")),
        caveat=CAVEATS.get(benchmark["dataset"]) if benchmark else None,
        curves=draw_curves(events_dir) if events_dir else {},
        settings=_format_settings(settings),
    )


def compute_dice_interval(rows: Sequence[ClassMetrics]) -> tuple[float, float] | None:
    """Return the 95% interval of the mean over classes of each class's mean Dice over its cases.

    That is not a mean over patients where they differ in their scans or classes, so its standard error
    comes from leaving out one patient at a time (the jackknife). Where they do not differ, this is
    exactly the t interval of the patients' means.
    """
    patients = {patient: index for index, patient in enumerate(dict.fromkeys(map(_get_patient, rows)))}
    if len(patients) < MIN_PATIENTS:
        return None
    classes = {value: index for index, value in enumerate({row.label_value for row in rows})}
    sums, counts = np.zeros((2, len(patients), len(classes)))
    for row in rows:
        cell = patients[_get_patient(row)], classes[row.label_value]
        sums[cell] += row.scores["dice"]
        counts[cell] += 1
    mean_dice = (sums.sum(axis=0) / counts.sum(axis=0)).mean()
    remaining_counts = counts.sum(axis=0) - counts
    jackknife_means = ((sums.sum(axis=0) - sums) / remaining_counts.clip(min=1)).mean(
        axis=1, where=remaining_counts > 0
    )
    interval = compute_mean_interval(
        (mean_dice + (len(patients) - 1) * (jackknife_means.mean() - jackknife_means)).tolist()
    )
    assert interval is not None
    return max(interval[0], 0.0), min(interval[1], 1.0)


def _get_patient(row: ClassMetrics) -> str:
    return row.case if row.patient is None else row.patient


def _compute_mean_dice(rows: Sequence[ClassMetrics]) -> float:
    return fmean(row.scores["dice"] for row in rows)


def _group_worst_first(rows: Sequence[ClassMetrics]) -> dict[str, list[ClassMetrics]]:
    cases: dict[str, list[ClassMetrics]] = {}
    for row in rows:
        cases.setdefault(row.case, []).append(row)
    return dict(sorted(cases.items(), key=lambda case: _compute_mean_dice(case[1])))


def _select_examples(worst_first: Sequence[str]) -> dict[str, str]:
    """Select the cases to draw, each at most once."""
    if len(worst_first) < 2:
        return {"Only case": worst_first[0]} if worst_first else {}
    median = {"Median": worst_first[(len(worst_first) - 1) // 2]} if len(worst_first) > 2 else {}
    return {"Best": worst_first[-1], **median, "Worst": worst_first[0]}


def _format_settings(settings: Mapping[str, Any]) -> dict[str, str]:
    """Format `settings` as in a config. Paths are omitted, because they can identify people to the page's readers."""
    return {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in sorted({**settings, **settings["plan"]}.items())
        if name not in _HIDDEN_SETTINGS
        and not name.endswith("_dir")
        and not (isinstance(value, str) and Path(value).is_absolute())
    }
