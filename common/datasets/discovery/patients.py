"""Grouping cases by patient."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from unicodedata import normalize

from scipy.cluster.hierarchy import DisjointSet

from common.base.errors import InputError
from common.datasets.case import LA_FILENAME, Case, get_case_name
from common.datasets.discovery.name_groups import NameGroup, describe_ambiguous_groups, group_names, match_patient_id
from common.io.dicom import read_patient_id
from common.io.readers import RASTER_SUFFIXES, get_suffix

PLACEHOLDER_ID_PATTERN = r"anon|anonym\w*[a-z]|unknown|none|n/?a|0*"
TABLE_DELIMITERS = ",;\t"


class CaseLookup:
    """An index of `cases` by case name and by file name. Letter case matters only where it distinguishes two cases."""

    def __init__(self, cases: Sequence[Case]) -> None:
        self._cases = cases
        self._by_name = self._build_index(lambda case: [normalize("NFC", case.name)])

    @cached_property
    def _by_filename(self) -> dict[str, list[Case]]:
        return self._build_index(lambda case: [normalize("NFC", get_case_name(case.image))])

    @cached_property
    def _by_normalized_name(self) -> dict[str, list[Case]]:
        return self._build_index(lambda case: {_normalize_id(case.name), _normalize_id(get_case_name(case.image))})

    def _build_index(self, get_keys: Callable[[Case], Iterable[str]]) -> dict[str, list[Case]]:
        index = defaultdict(list)
        for case in self._cases:
            for key in get_keys(case):
                index[key].append(case)
        return index

    def find_case(self, name: str, setting: str) -> Case:
        """Return the case with the case name or file name `name`. Errors name the `setting`."""
        name = normalize("NFC", name)
        if not (matches := self._by_name.get(name)):
            path = Path(name.replace("\\", "/"))
            relative = path.as_posix()[: -len(get_suffix(path) or "") or None]
            filename = path.parent.name if path.name == LA_FILENAME else relative.rpartition("/")[2]
            matches = (
                self._by_name.get(relative)
                or self._by_filename.get(filename)
                or self._by_normalized_name.get(_normalize_id(relative))
                or self._by_normalized_name.get(_normalize_id(filename), [])
            )
        if len(matches) != 1:
            example = self._cases[0].name if self._cases else ""
            raise InputError(f"{setting}: {name!r} matches {len(matches)} cases. Use a name such as {example!r}.")
        return matches[0]


def find_case(cases: Sequence[Case], name: str, setting: str) -> Case:
    """Return the one of `cases` with the case name or file name `name`. Errors name the `setting`."""
    return CaseLookup(cases).find_case(name, setting)


def assign_patients(cases: Sequence[Case], groups: Sequence[Sequence[str]], allow_missing: bool = False) -> list[Case]:
    """Set the patient of all `cases`. The user's `groups` of case names override the inferred patients.

    An unlisted case joins the group of a case with the same inferred patient. With `allow_missing`, unknown names in
    `groups` are ignored.
    """
    inferred, explicit, lookup = _infer_patients(cases), {}, CaseLookup(cases)
    for group in groups:
        for name in group:
            with suppress(*[InputError] * allow_missing):
                explicit[lookup.find_case(name, "patients").name] = group[0]
    overrides = {inferred[name]: patient for name, patient in reversed(explicit.items())}
    patients = {name: explicit.get(name) or overrides.get(patient, patient) for name, patient in inferred.items()}
    return [replace(case, patient=patients[case.name]) for case in cases]


def collect_grouping_warnings(cases: Sequence[Case]) -> list[str]:
    """Return a warning if the patients of `cases`, from `assign_patients`, were inferred from ambiguous names."""
    patients = {case.name: case.patient for case in cases if not match_patient_id(case.name)}
    return describe_ambiguous_groups(
        group for group in _group_by_name(cases) if all(patients.get(name) == group.patient for name in group.names)
    )


def _group_by_name(cases: Sequence[Case]) -> list[NameGroup]:
    may_be_slices = any(case.image.suffix.lower() in RASTER_SUFFIXES for case in cases)
    return group_names([case.name for case in cases], may_be_slices)


def _infer_patients(cases: Sequence[Case]) -> dict[str, str]:
    """Map case names to patients: by DICOM patient ID or an ID in the name, or else by the structure of the names."""
    by_structure = {name: group.patient for group in _group_by_name(cases) for name in group.names}
    sets = DisjointSet(case.name for case in cases)
    primary_ids: dict[str, str] = {}
    first_case_by_id: dict[str, str] = {}
    for case in cases:
        ids = list(filter(None, (case.patient, _read_dicom_patient(case), match_patient_id(case.name))))
        primary_ids[case.name] = ids[0] if ids else by_structure[case.name]
        for patient_id in ids or [primary_ids[case.name]]:
            canonical_id = re.sub(r"^([a-z]+)[-_ ]?0*(\d+)$", r"\1\2", patient_id)  # patient01 equals patient_1.
            sets.merge(first_case_by_id.setdefault(canonical_id, case.name), case.name)
    patients: dict[str, str] = {}
    for names in sets.subsets():
        patients |= dict.fromkeys(names, primary_ids[min(names)])
    return patients


def _read_dicom_patient(case: Case) -> str:
    patient = "" if get_suffix(case.image) else read_patient_id(case.image)
    return "" if re.fullmatch(PLACEHOLDER_ID_PATTERN, patient, re.IGNORECASE) else patient


def _normalize_id(text: str) -> str:
    """Remove the differences that typing or a spreadsheet introduces: letter case, spaces and leading zeros."""
    text = re.sub(r"^(\d+)[.,]0$", r"\1", normalize("NFKC", text).casefold().strip())
    text = re.sub(r"(?<!\d)0+(?=\d)", "", text)
    return re.sub(r"(?<!\d)\s+|\s+(?!\d)", "", " ".join(text.split()))  # "1 12" stays distinct from "11 2".


def read_patient_groups(path: Path, cases: Sequence[Case], allow_missing: bool = False) -> list[list[str]]:
    """Group the names of `cases` by the table at `path`, which has the columns case and patient.

    With `allow_missing`, rows for other cases are ignored, unless no row matches.
    """
    lookup, errors = CaseLookup(cases), []
    patients: dict[str, str] = {}
    for line_number, entry, patient in _read_table(path):
        try:
            name = lookup.find_case(entry, f"{path}, line {line_number}").name
        except InputError as error:
            errors.append(str(error))
            continue
        if not (patient_id := _normalize_id(patient)) or patients.setdefault(name, patient_id) != patient_id:
            raise InputError(f"{path}, line {line_number}: the case {name!r} must have exactly one patient.")
    if errors and not (allow_missing and patients):
        raise InputError.from_messages("patients: some rows match no single case", errors)
    groups = defaultdict(list)
    for name, patient_id in patients.items():
        groups[patient_id].append(name)
    return list(groups.values())


def _read_table(path: Path) -> list[tuple[int, str, str]]:
    """Return the line number, case and patient of each row. Lines above the header, such as a title, are skipped."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from error
    for delimiter in TABLE_DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):
            headers = ([cell.strip().lower() for cell in cells] for cells in reader)
            header = next((cells for cells in headers if {"case", "patient"} <= set(cells)), [])
            rows = ((reader.line_num, dict(zip(header, map(str.strip, cells), strict=False))) for cells in reader)
            if table := [
                (line, row.get("case", ""), row.get("patient", "")) for line, row in rows if any(row.values())
            ]:
                return table
    raise InputError(f"{path}: its first line must name the columns case and patient, followed by rows.")
