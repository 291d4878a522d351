"""The text summary of a dataset and its warnings."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from common.base.errors import join_truncated
from common.datasets.case import group_by_patient
from common.datasets.discovery.patients import collect_grouping_warnings
from common.datasets.index import DatasetIndex
from common.datasets.label_checks import find_label_anomalies
from common.datasets.scan_checks import find_scan_outliers
from common.datasets.statistics import CaseStatistics

Classes = Mapping[int, str | None]


def describe_dataset(index: DatasetIndex, statistics: Sequence[CaseStatistics], classes: Classes) -> dict[str, str]:
    """Return the rows of the summary of `index`, its case `statistics` and its `classes`, by heading."""
    cases, patients = index.cases, group_by_patient(index.cases)
    labeled = [case for case in cases if case.label]
    groups = [
        f"{name}: {join_truncated([case.name for case in group], 4)}"
        for name, group in patients.items()
        if len(group) > 1
    ]
    spacings = [entry.spacing_mm for entry in statistics if entry.spacing_mm]
    values = [f"{value} ({name})" if name else str(value) for value, name in classes.items()]
    return {
        "Layout": index.layout,
        "Scans": f"{len(cases)}, of which {len(labeled)} labelled and {len(cases) - len(labeled)} unlabelled",
        "Patients": f"{len(patients)}, of whom {len(group_by_patient(labeled))} labelled",
        "Grouping": join_truncated(groups, 3, "; ") or "one scan per patient. If that is wrong, give --patients",
        "Channels": _format_range([entry.channels] for entry in statistics),
        "Size": _format_range(entry.size for entry in statistics),
        "Spacing": f"{_format_range(spacings)} mm" if spacings else "not stated in the files",
        "Labels": ", ".join(values) or "none",
    }


def format_overview(overview: Mapping[str, str]) -> list[str]:
    return [f"{name + ':':11}{value}" for name, value in overview.items()]


def collect_dataset_warnings(index: DatasetIndex, statistics: Sequence[CaseStatistics], classes: Classes) -> list[str]:
    """Return warnings about `index`, its case `statistics` and its `classes`: valid, but possibly unintended."""
    names_by_warning, names_by_fingerprint = defaultdict(list), defaultdict(list)
    for entry in statistics:
        names_by_fingerprint[entry.fingerprint].append(entry.case.name)
        for warning in entry.warnings:
            names_by_warning[warning].append(entry.case.name)
    labeled = [entry for entry in statistics if entry.structures]
    for name, warning in (*find_scan_outliers(statistics), *find_label_anomalies(labeled, classes)):
        names_by_warning[warning].append(name)
    return [
        *index.warnings,
        *collect_grouping_warnings(index.cases),
        *(f"{join_truncated(names, 8 if len(names) <= 8 else 2)}: {text}" for text, names in names_by_warning.items()),
        *(f"{' and '.join(names)} are the same scan" for names in names_by_fingerprint.values() if len(names) > 1),
        *_iterate_class_warnings(index, labeled, classes),
    ]


def _iterate_class_warnings(index: DatasetIndex, labeled: Sequence[CaseStatistics], classes: Classes) -> Iterable[str]:
    if not any(case.label for case in index.cases):
        yield "no scan has a label, so this directory can be predicted but not trained on"
    present = {
        (structure.name or classes.get(value) or "").casefold()
        for entry in labeled
        for value, structure in entry.structures.items()
    }
    for value, name in {**index.class_names, **classes}.items():
        if name and value != index.ignore_value and name.casefold() not in present:
            yield f"no label contains the class {value} ({name})"
    if len(classes) > 1 and labeled and all(len(entry.structures) == 1 for entry in labeled):
        yield "no label has more than one class. If they all show one structure, give it one value or name"
    if len({bool(entry.names) for entry in labeled}) > 1:
        yield "only some labels name their structures. The values of the others are taken to mean those listed above"


def _format_range(rows: Iterable[Sequence[float]]) -> str:
    columns = list(zip(*rows, strict=False))
    return " to ".join(dict.fromkeys("×".join(f"{bound(column):.4g}" for column in columns) for bound in (min, max)))
