"""Validating and summarising a dataset, for `semiseg check`."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from common.base.errors import MAX_LISTED_MESSAGES, InputError
from common.base.output_directory import OutputDirectory, create_timestamped_directory
from common.datasets.case import find_patient_overlaps
from common.datasets.discovery.patients import read_patient_groups
from common.datasets.index import DatasetIndex, index_dataset
from common.datasets.loading import LoadedCase
from common.datasets.overview import collect_dataset_warnings, describe_dataset, format_overview
from common.datasets.statistics import CaseStatistics, analyze_cases, find_classes, find_inconsistencies
from common.datasets.time_series import exclude_time_series
from common.io.geometry import ResamplingGeometry
from common.reports.orientation import get_axis_directions
from common.reports.overlays import Overlay, OverlayInput, draw_overlay
from common.reports.rendering import render_page
from common.schemas.label_map import LabelMap

PAGE_FILENAME = "check.html"
# Beyond this many cases, the page shows only those with a warning.
MAX_OVERLAYS = 200
MAX_UNLABELED_OVERLAYS = 12


@dataclass(frozen=True)
class Findings:
    """The result of `check`.

    Attributes:
        overview: The dataset overview, as text by heading.
        faults: The errors. Training does not start while there is one.
        warnings: Irregularities that do not prevent training.
        page: The path of check.html.
    """

    overview: dict[str, str]
    faults: list[str]
    warnings: list[str]
    page: Path

    def __str__(self) -> str:
        lines = format_overview(self.overview)
        for heading, messages in (("Warnings", self.warnings), ("Errors", self.faults)):
            lines += ["", str(InputError.from_messages(heading, messages))] if messages else []
        is_truncated = max(len(self.faults), len(self.warnings)) > MAX_LISTED_MESSAGES
        heading = "Overlays and the complete lists" if is_truncated else "Overlays"
        return "\n".join([*lines, "", *["No errors."] * (not self.faults), f"{heading}: {self.page}"])


def check(
    dataset_dir: str | PathLike[str],
    output_dir: str | PathLike[str] | None = None,
    patients: str | PathLike[str] | None = None,
) -> Findings:
    """Validate a dataset, summarise it, and draw its labels over its scans.

    The command exits with status 1 if the dataset has errors.

    Args:
        dataset_dir: A directory of scans and labels, or a datalist.
        output_dir: The directory for check.html. The default is a new directory in ./checks.
        patients: A CSV file with the columns case and patient.

    Returns:
        The overview, the errors, the warnings and the path of check.html.
    """
    root = Path(dataset_dir).expanduser().absolute()
    index = exclude_time_series(index_with_patient_table(root, patients)[0])
    statistics: list[CaseStatistics] = []
    overlays: list[Overlay] = []
    errors = index.errors + find_patient_overlaps(index.declared_subsets)
    cases = sorted(index.cases, key=lambda case: not case.label)
    overlay_count = min(MAX_OVERLAYS, sum(bool(case.label) for case in cases) + MAX_UNLABELED_OVERLAYS)
    label_values = [value for value in index.class_names if value != index.ignore_value]
    for result in analyze_cases(cases, index.ignore_value):
        if isinstance(result, InputError):
            errors.append(str(result))
            continue
        statistics.append(result[0])
        if len(statistics) <= overlay_count or (_is_labeled_with_warning(*result) and len(overlays) < 2 * MAX_OVERLAYS):
            overlays.append(_draw_case(*result, find_classes(statistics, {}), label_values))
    errors += find_inconsistencies(statistics)
    classes = find_classes(statistics, index.class_names)
    overview = describe_dataset(index, statistics, classes)
    warnings = collect_dataset_warnings(index, statistics, classes)

    names = {value: classes.get(value) or index.class_names.get(value) or str(value) for value in label_values}
    messages = {"overview": overview, "errors": errors, "warnings": warnings}
    page = render_page("check.html", title=root.name, **messages, overlays=overlays, class_names=names)
    path = Path(output_dir).expanduser() if output_dir else create_timestamped_directory(Path("checks"))
    (output_directory := OutputDirectory(path)).write_text(PAGE_FILENAME, page)
    return Findings(overview, errors, warnings, output_directory.path / PAGE_FILENAME)


def index_with_patient_table(root: Path, table: str | PathLike[str] | None) -> tuple[DatasetIndex, list[list[str]]]:
    """Index the dataset at `root` with the patients of the CSV file `table`. Also return each patient's cases."""
    index = index_dataset(root)
    if table is None:
        return index, []
    groups = read_patient_groups(Path(table).expanduser(), index.cases)
    return index_dataset(root, groups), groups


def _is_labeled_with_warning(statistics: CaseStatistics, loaded: LoadedCase) -> bool:
    """Return whether the case is labelled and has a warning other than a label or channel conversion."""
    has_content_warning = not set(statistics.warnings) <= set(loaded.warnings)
    return bool(statistics.case.label) and (has_content_warning or loaded.has_header_warning)


def _draw_case(
    statistics: CaseStatistics, loaded: LoadedCase, classes: dict[int, str | None], label_values: list[int]
) -> Overlay:
    """New values are appended to `label_values`, so that each class keeps its colour."""
    label = loaded.label
    if label is not None and loaded.names:
        label_map = LabelMap((0, *classes), tuple(name or "" for name in classes.values()))
        label = label_map.value_table[label_map.to_indices(label, loaded.names)]
    label_values += [value for value in classes if value not in label_values]
    affine = None if loaded.has_header_warning else loaded.affine
    directions = get_axis_directions(affine, ResamplingGeometry.create_identity(statistics.size))
    case = OverlayInput(statistics.case.name, loaded.image[0], label, None, loaded.spacing_mm, directions)
    return draw_overlay(case, label_values)
