"""Scoring a model on held-out scans, and writing the scores with their report."""

import platform
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import monai
import numpy as np
import torch
from torch import Tensor

import semiseg
from common.base.output_directory import OutputDirectory
from common.data.cache import PreprocessedCase
from common.data.leakage import separate_seen_patients
from common.io.geometry import get_effective_geometry
from common.metrics.aggregation import ClassMetrics, Summary, choose_unit, score_case, summarize_metrics, write_results
from common.metrics.overlap import compute_overlap, iterate_class_masks
from common.reports.orientation import get_axis_directions
from common.reports.overlays import OverlayInput
from common.runtime import distributed
from common.schemas.label_map import IGNORE_INDEX
from common.schemas.plan import Plan
from common.settings import ScoringSettings
from common.transforms.resampling import resample_to_network
from semiseg.methods.registry import get_method, list_methods

SEEN_DIRECTORY = "seen_unlabeled"
TRANSDUCTIVE_NOTE = (
    "These scans were seen in training without their labels, so their scores may be higher than those of new scans."
)

Predict = Callable[[PreprocessedCase], Tensor]


def _convert_to_label_values(classes: Tensor, plan: Plan) -> Tensor:
    """Convert class indices to label values, and ignored voxels to background."""
    if plan.ignore_value is None and plan.label_values == tuple(range(plan.num_classes)):
        return classes
    return torch.from_numpy(plan.label_map.value_table).to(classes.device)[classes.int()]


def _iterate_predictions(
    scans: Sequence[PreprocessedCase], predict: Predict, plan: Plan
) -> Iterator[tuple[PreprocessedCase, Tensor, Tensor]]:
    """Yield each scan of this rank's shard with its prediction and reference, as label values on its native grid."""
    for scan in distributed.show_progress(distributed.get_shard(scans), "Scoring"):
        assert scan.native_label is not None
        prediction = predict(scan)
        classes = scan.native_label[0].to(prediction.device)
        if plan.ignore_value is not None:
            prediction = prediction * (classes != IGNORE_INDEX)
        yield scan, prediction, _convert_to_label_values(classes, plan)


def compute_mean_dice(scans: Sequence[PreprocessedCase], predict: Predict, plan: Plan) -> float:
    """Return the mean Dice of `score_scans` without computing distances, or 0 if every mask is empty."""
    by_scan = []
    for _, prediction, reference in _iterate_predictions(scans, predict, plan):
        classes = iterate_class_masks(prediction, reference, plan.label_values[1:])
        by_scan.append({value: compute_overlap(*masks)[0].item() for value, *masks in classes})
    by_scan = distributed.gather_shards(by_scan)
    means = [fmean(scan[value] for scan in by_scan if value in scan) for value in set().union(*by_scan)]
    return fmean(means) if means else 0.0


def score_scans(
    scans: Sequence[PreprocessedCase], predict: Predict, settings: ScoringSettings
) -> tuple[list[ClassMetrics], Summary]:
    """Return the metrics and the summary of all `scans`. Each rank calls `predict` on its shard."""
    unit, plan = choose_unit(settings.unit, {scan.name: scan.spacing_mm for scan in scans}), settings.plan
    by_scan = []
    for scan, prediction, reference in _iterate_predictions(scans, predict, plan):
        spacing = scan.spacing_mm if unit == "mm" else None
        case_rows = score_case(scan.name, prediction, reference, plan.label_values[1:], spacing)
        by_scan.append([replace(row, patient=scan.patient) for row in case_rows])
    rows = [row for case_rows in distributed.gather_shards(by_scan) for row in case_rows]
    summary = summarize_metrics(rows, len(scans), unit)
    for value, name in zip(plan.label_values[1:], plan.class_names or (), strict=False):
        summary["classes"].get(str(value), {})["name"] = name
    return rows, summary | settings.model_dump(include={"protocol", "largest_component", "precision"})


def score_and_report(
    scans: Sequence[PreprocessedCase],
    predict: Predict,
    settings: ScoringSettings,
    directory: OutputDirectory,
    metadata: Mapping[str, Any],
    events_dir: Path | None = None,
) -> Summary:
    """Write `cases.csv`, `report.html` and `summary.json`, which includes `metadata`, to `directory`.

    Scans that the weights in `settings` saw without a label share no mean with the others. If there are both, their
    results go to a subdirectory.
    """
    provenance = settings.model.provenance if settings.model else None
    unseen, seen = separate_seen_patients(scans, provenance, settings.fold) if provenance else (scans, [])
    citations = {method.name: method.reference for method in map(get_method, list_methods())}
    versions = {"semiseg": semiseg.__version__, "python": platform.python_version()}
    values: Summary = {
        "labels_only": bool(provenance and provenance.learnt_from and not provenance.seen_unlabeled),
        "citation": citations.get(metadata.get("method", "")),
        "versions": versions | {"monai": monai.__version__, "torch": str(torch.__version__)},
        "notes": [],
        **metadata,
    }
    if seen:
        values["benchmark"] = None  # The published scores are not comparable.
        seen_values = values | {"is_transductive": True, "notes": [*values["notes"], TRANSDUCTIVE_NOTE]}
        seen_directory = OutputDirectory(directory.path / SEEN_DIRECTORY) if unseen else directory
        summary = _write_scores(seen, predict, settings, seen_directory, seen_values, events_dir)
        if not unseen:
            return summary
        dice = "" if summary["mean"]["dice"] is None else f", with Dice {summary['mean']['dice']:.4f}"
        note = f"{len(seen)} further scans were seen in training without their labels, and are scored separately in "
        values["notes"] = [*values["notes"], f"{note}{SEEN_DIRECTORY}/{dice}."]
        values[SEEN_DIRECTORY] = {key: summary[key] for key in ("mean", "unit", "num_cases")}
    return _write_scores(unseen, predict, settings, directory, values, events_dir)


def _write_scores(
    scans: Sequence[PreprocessedCase],
    predict: Predict,
    settings: ScoringSettings,
    directory: OutputDirectory,
    metadata: Mapping[str, object],
    events_dir: Path | None,
) -> Summary:
    from common.reports.report import render_report  # Imports Matplotlib, which is slow and needed only here.

    # Which cases the report shows is known only at the end. Compressed, all their masks need little memory.
    compressed_masks: dict[str, bytes] = {}

    def predict_and_store(scan: PreprocessedCase) -> Tensor:
        mask = predict(scan)
        values = mask.cpu() if mask.dtype == torch.uint8 else mask.cpu().float()
        resampled = resample_to_network(values[None], scan.grid, nearest=True)
        compressed_masks[scan.name] = zlib.compress(resampled.numpy().astype(np.uint16).data, 1)
        return mask

    def create_overlay_input(name: str) -> OverlayInput:
        scan = next(scan for scan in scans if scan.name == name)
        assert scan.label is not None
        prediction = np.frombuffer(zlib.decompress(compressed_masks[name]), np.uint16).reshape(scan.grid.size)
        reference = _convert_to_label_values(scan.label[0], settings.plan).numpy()
        affine, _ = get_effective_geometry(settings.plan, scan.affine, scan.spacing_mm)
        directions = get_axis_directions(affine, scan.grid)
        spacing_mm = scan.grid.spacing_mm or scan.spacing_mm
        return OverlayInput(name, scan.image[0].numpy(), reference, prediction, spacing_mm, directions, scan.grid)

    rows, summary = score_scans(scans, predict_and_store, settings)
    summary |= metadata
    for shard in distributed.gather_objects(compressed_masks):
        compressed_masks.update(shard)
    values = settings.model_dump(mode="json", exclude={"device", "components"}) | {"device": str(settings.device)}
    if distributed.is_main_process():
        write_results(directory, rows, summary, render_report(rows, summary, values, create_overlay_input, events_dir))
    return summary
