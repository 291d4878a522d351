"""The metrics of one mask, of one case and of a dataset."""

import csv
import io
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from common.base.errors import InputError
from common.base.escaping import escape_spreadsheet_cell
from common.base.output_directory import OutputDirectory
from common.metrics.overlap import compute_overlap, find_mask_bounds, is_nonempty, iterate_class_masks
from common.metrics.reference_digest import compute_reference_digest
from common.metrics.surface_distance import choose_axis_order, compute_nearest_distances, extract_surface
from common.schemas.results import CASES_FILENAME, REPORT_FILENAME, SETTINGS_FILENAME, SUMMARY_FILENAME, DistanceUnit

Summary = dict[str, Any]
# As stored in cases.csv: detected, false negative and false positive.
Status = Literal["found", "missed", "invented"]


class MetricValues(NamedTuple):
    """Float64 scalars on the masks' device. Distances are in the unit of the spacing."""

    dice: Tensor
    jaccard: Tensor
    hd95: Tensor
    asd: Tensor


def compute_metrics(
    prediction: Tensor, reference: Tensor, spacing: Sequence[float] | None = None, size: Sequence[int] | None = None
) -> MetricValues:
    """Compare the boolean masks `prediction` and `reference`, in 2D or 3D, in voxels unless `spacing` is given.

    95HD is one percentile of the distances of both directions, unlike MONAI's. ASD is from the prediction to the
    reference only. If one mask is empty, both are the image's diagonal. If both masks are empty, all four metrics are
    NaN. `size` is the image's size, if the masks are crops of it.
    """
    spacing, union = spacing or (1.0,) * reference.ndim, prediction | reference
    if not is_nonempty(union):
        return MetricValues(*torch.full((4,), torch.nan, dtype=torch.float64, device=union.device))
    box, axes = find_mask_bounds(union), choose_axis_order(spacing)
    masks = [mask[box].permute(axes).contiguous() for mask in (prediction, reference)]
    dice, jaccard = compute_overlap(*masks)
    if dice == 0 and not all(map(is_nonempty, masks)):
        extents = (length * step for length, step in zip(size or reference.shape, spacing, strict=True))
        diagonal = dice.new_tensor(math.hypot(*extents))
        return MetricValues(dice, jaccard, diagonal, diagonal)
    (predicted, true), steps = map(extract_surface, masks), [spacing[axis] for axis in axes]
    outward = compute_nearest_distances(predicted, true, steps)
    inward = compute_nearest_distances(true, predicted, steps)
    return MetricValues(dice, jaccard, _compute_quantile(torch.cat([outward, inward]), 0.95), outward.mean())


def _compute_quantile(values: Tensor, quantile: float) -> Tensor:
    """`torch.quantile` sorts all values, and raises an error for more than 16 million."""
    below, fraction = divmod(quantile * (len(values) - 1), 1)
    highest = values.topk(len(values) - int(below), sorted=False).values
    lowest_two = highest.topk(min(len(highest), 2), largest=False).values
    return lowest_two[0].lerp(lowest_two[-1], fraction)


@dataclass(frozen=True)
class ClassMetrics:
    """The metrics of one class in one case.

    `patient` is None if the case name identifies the patient. `reference_digest` is empty for a false positive.
    """

    case: str
    label_value: int
    scores: dict[str, float]
    status: Status
    patient: str | None = None
    reference_digest: str = ""


def choose_unit(requested: DistanceUnit | None, spacings_mm: Mapping[str, Sequence[float] | None]) -> DistanceUnit:
    """Return one unit for all cases: "mm" if they have `spacings_mm`, unless "voxel" is `requested`."""
    missing = [name for name, spacing in spacings_mm.items() if spacing is None]
    if requested == "voxel" or (requested is None and len(missing) == len(spacings_mm)):
        return "voxel"
    if missing:
        raise InputError(f"unit: case '{missing[0]}' has no spacing, so distances cannot be in mm. Use --unit voxel.")
    return "mm"


def score_case(
    name: str, prediction: Tensor, reference: Tensor, label_values: Iterable[int], spacing: Sequence[float] | None
) -> list[ClassMetrics]:
    """Return a row of case `name` for each of `label_values` that occurs in `prediction` or `reference`."""
    rows, reference_array = [], reference.cpu().numpy()
    for value, predicted, true in iterate_class_masks(prediction, reference, label_values):
        metrics = compute_metrics(predicted, true, spacing, reference.shape)
        scores = {metric: score.item() for metric, score in metrics._asdict().items()}
        status: Status = "invented" if not is_nonempty(true) else "found" if is_nonempty(predicted) else "missed"
        digest = "" if status == "invented" else compute_reference_digest(reference_array == value)
        rows.append(ClassMetrics(name, value, scores, status, reference_digest=digest))
    return rows


def _compute_means(scores: Sequence[Mapping[str, float]]) -> dict[str, float | None]:
    return {metric: fmean(row[metric] for row in scores) if scores else None for metric in MetricValues._fields}


def _count_errors(rows: Sequence[ClassMetrics]) -> dict[str, int]:
    return {f"num_{status}": sum(row.status == status for row in rows) for status in ("missed", "invented")}


def summarize_metrics(rows: Sequence[ClassMetrics], num_cases: int, unit: DistanceUnit) -> Summary:
    """Average `rows` for each class over the cases that contain it, and then over the classes."""
    classes: dict[str, Any] = {}
    for value in sorted({row.label_value for row in rows}):
        class_rows = [row for row in rows if row.label_value == value]
        class_mean = _compute_means([row.scores for row in class_rows])
        classes[str(value)] = {"mean": class_mean, "num_cases": len(class_rows), **_count_errors(class_rows)}
    mean = _compute_means([entry["mean"] for entry in classes.values()])
    return {"mean": mean, "unit": unit, "num_cases": num_cases, **_count_errors(rows), "classes": classes}


def format_summary(summary: Summary) -> str:
    mean = summary["mean"]
    if mean["dice"] is None:
        return f"No structure is in any of the {summary['num_cases']} cases or their predictions."
    fields = [
        f"Dice {mean['dice']:.4f}, Jaccard {mean['jaccard']:.4f}, 95HD {mean['hd95']:.2f} and ASD {mean['asd']:.2f} "
        f"({summary['unit']}) on {summary['num_cases']} cases"
    ]
    if "protocol" in summary:
        fields.append(f"protocol {summary['protocol']}")
    fields += [f"{summary[f'num_{status}']} {status}" for status in ("missed", "invented") if summary[f"num_{status}"]]
    return "\n".join([", ".join(fields), *summary.get("notes", [])])


def check_results_directory(directory: OutputDirectory) -> None:
    """Raise `InputError` before scoring if results in `directory` would replace or pass for other results."""
    directory.path.mkdir(parents=True, exist_ok=True)
    directory.check_unmodified(CASES_FILENAME, SUMMARY_FILENAME, REPORT_FILENAME)
    if (directory.path / SETTINGS_FILENAME).exists():
        raise InputError(f"output_dir: {directory.path} has a training run's {SETTINGS_FILENAME}. Choose another.")


def write_results(
    directory: OutputDirectory, rows: Sequence[ClassMetrics], summary: Summary, report: str | None = None
) -> None:
    """Write `rows`, `report` and `summary` to `directory`. The summary is last, so that it indicates completion."""
    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow(["case", "class", *MetricValues._fields, "unit", "status", "patient", "reference"])
    for row in rows:
        case, patient = escape_spreadsheet_cell(row.case), escape_spreadsheet_cell(row.patient or row.case)
        metrics = [*row.scores.values(), summary["unit"]]
        writer.writerow([case, row.label_value, *metrics, row.status, patient, row.reference_digest])
    directory.check_unmodified(CASES_FILENAME, SUMMARY_FILENAME)
    directory.write_text(CASES_FILENAME, table.getvalue())
    if report:
        directory.write_text(REPORT_FILENAME, report)
    directory.write_text(SUMMARY_FILENAME, json.dumps(summary, indent=2) + "\n")
