"""The patient of each case in the runs that `compare` is given."""

from collections.abc import Sequence

from scipy.cluster.hierarchy import DisjointSet

from common.base.errors import InputError
from common.datasets.discovery.name_groups import describe_ambiguous_groups, group_names, match_patient_id
from semiseg.commands.compare.runs import ScoredRun


def map_cases_to_patients(runs: Sequence[ScoredRun]) -> tuple[dict[str, str], list[str]]:
    """Return a patient key for each case in `runs`, and warnings about the grouping.

    The patients that a run knows from its dataset or from a table take precedence over those inferred from names.
    """
    sets = DisjointSet(("case", row.case) for run in runs for row in run.rows)

    def merge_case(case: str, patient: str) -> None:
        sets.add(("patient", patient))
        sets.merge(("patient", patient), ("case", case))

    cases = sorted(case for _, case in sets)
    known_by_run = [_get_known_patients(run) for run in runs]
    _require_same_grouping(runs, known_by_run)
    for known in known_by_run:
        for case, patient in known.items():
            merge_case(case, patient)
    unknown = set(cases).difference(*known_by_run)
    inferred = [row for run in runs if _records_patients(run) for row in run.rows if row.case in unknown]
    for row in inferred:
        merge_case(row.case, row.patient)
    unknown -= {row.case for row in inferred}
    groups = group_names(cases, may_be_slices=True)  # The names do not show whether the files were 2D.
    for group in groups:
        for case in unknown.intersection(group.names):
            merge_case(case, match_patient_id(case) or group.patient)
    warnings = describe_ambiguous_groups(
        group for group in groups if all(name in unknown and not match_patient_id(name) for name in group.names)
    )
    return {case: str(sets["case", case]) for case in cases}, warnings


def _records_patients(run: ScoredRun) -> bool:
    """Results without reference digests are from version 0.1, which repeats the case name for an unknown patient."""
    return any(row.reference for row in run.rows) or bool(run.record and (run.record.model_extra or {}).get("patients"))


def _get_known_patients(run: ScoredRun) -> dict[str, str]:
    if run.summary.patients_from_names:
        return {}
    patients = {row.case: row.patient for row in run.rows if row.patient}
    if _records_patients(run):
        return patients
    names = {patient for case, patient in patients.items() if patient != case}
    return {case: patient for case, patient in patients.items() if patient in names}


def _require_same_grouping(runs: Sequence[ScoredRun], known_by_run: Sequence[dict[str, str]]) -> None:
    """Raise `InputError` if two cases are one patient in one run and two in another. Patient names may differ."""
    for run, known in zip(runs, known_by_run, strict=True):
        for other_run, other in zip(runs, known_by_run, strict=True):
            first_cases: dict[str, str] = {}
            for case in filter(other.__contains__, known):
                if other[first := first_cases.setdefault(known[case], case)] != other[case]:
                    raise InputError(
                        f"The case {case} belongs to {known[case]} in {run.directory}, as {first} does, but they are "
                        f"two patients in {other_run.directory}. Score the runs with the same patients."
                    )
