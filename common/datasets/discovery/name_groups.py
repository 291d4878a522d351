"""Inferring patients from the structure of case names, where no header or table identifies them.

A name is split into fields, as in `site/`, `p1/`, `visit1` or `NAME-00001-`, `001`. The patient is the prefix that
ends at the first level of fields that looks like patient IDs, so the coarsest plausible grouping is chosen.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from statistics import median

from common.datasets.discovery.sources import infer_subset

PATIENT_ID_PATTERN = r"(?<![a-z])(?:sub-[a-z0-9]+|(?:patient|subject|subj|sub|pat|pt)[-_ ]?\d+)"
SEPARATORS = "/_-. "
_TIME_POINT = (
    r"(?:visit|ses|session|timepoint|tp|time|day|week|month|year|phase|fu|v)[-_ ]?\d+"
    r"|baseline|follow[-_ ]?up[-_ ]?\d*|(?:pre|post)(?:[-_ ]?op)?|ed|es"
)
_REPEAT = rf"{_TIME_POINT}|(?:frame|slice)[-_ ]?\d+"
# A field ends after a directory, after a number, and before a time point, frame or slice.
FIELD_BOUNDARY = re.compile(
    rf"(?<=/)|(?<=\d[-_ ])|(?<=[-_. ])(?=(?:{_REPEAT})(?:[-_ /]|$))|(?<=\d)(?=(?:visit|frame|slice)\d)"
    r"|(?<=\d\.)(?=[a-z]*\d+(?:[-_. ][a-z]+)?$)",  # case1.3, but not the decimal point of 1.5T_001.
    re.IGNORECASE,
)
_YEAR, _MONTH, _DAY = r"(?:19|20)\d\d", r"(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])"
_DATE = rf"{_YEAR}(?P<separator>[-_.]?){_MONTH}(?P=separator){_DAY}|{_DAY}[-_.]{_DAY}[-_.]{_YEAR}"
_TIME = r"[-_ T][0-2]\d(?:[-_.:]?[0-5]\d){1,2}"
# The numbers of a leading date, or of a DICOM UID, are not fields.
INDIVISIBLE_TEXT = re.compile(rf"(?<![^/])(?:{_DATE})(?:{_TIME})?(?!\d)[-_. ]?|(?<!\d)\d+(?:\.\d+){{3,}}")
TIME_POINT_FIELD = re.compile(rf"(?:{_TIME_POINT})(?![^-_ /])", re.IGNORECASE)
REPEAT_FIELD = re.compile(rf"(?:{_REPEAT})(?![^-_ /])", re.IGNORECASE)
ID_FIELD = re.compile(r"(?:.*[-_ ])?(?:case|p|pid|id|participant)[-_ ]?\d+[-_. /]?$", re.IGNORECASE)
SITE_FIELD = re.compile(
    r"(?:.*[-_ ])?(?:site|cent(?:er|re)|hospital|clinic|institution|scanner|vendor|cohort|batch|part|fold|dataset|task"
    r"|class|category|grade)"
    r"[-_ ]?(?:\d+|[a-z])?[-_ /]$",
    re.IGNORECASE,
)
CLASS_DIRECTORY = re.compile(
    r"(?<![a-z])(?:benign|malignant|(?:ab)?normal|healthy|control|disease|positive|negative|(?:un)?label+ed|other"
    r"|(?:no)?tumou?r|cancer|lesion|cyst|polyp|nodule|mass|covid|pneumonia|pneumothorax|fracture|stroke|nevus"
    r"|mild|moderate|severe|[a-z]{3,}(?:oma|itis|osis|pathy))[sd]?(?![a-z]).*/",
    re.IGNORECASE,
)
# Fewer groups than this, or groups with more volumes than this, need other evidence to be patients.
MIN_PATIENT_COUNT = 3
MAX_VOLUMES_PER_PATIENT = 8

Fields = Sequence[str]


@dataclass(frozen=True)
class NameGroup:
    """The `names` of one `patient`. It `is_ambiguous` if they could also be several patients."""

    patient: str
    names: list[str]
    is_ambiguous: bool


def match_patient_id(name: str) -> str:
    """Return the explicit patient ID in the case `name`, such as sub-01, or an empty string."""
    match = re.search(PATIENT_ID_PATTERN, name, re.IGNORECASE)
    return match[0].lower() if match else ""


def group_names(names: Collection[str], may_be_slices: bool) -> list[NameGroup]:
    """Partition the case `names` by patient. With `may_be_slices`, a patient can have any number of cases."""
    paths = _strip_shared_directories(names)
    fields = {name: _split_fields(path) for name, path in paths.items()}
    if has_leading_time_points := _has_leading_time_points(fields.values(), may_be_slices):
        fields = {name: parts[1:] for name, parts in fields.items()}
    levels = range(max(map(len, fields.values()), default=0))
    depth = next((level for level in levels if _is_patient_level(fields.values(), level, may_be_slices)), None)
    # If a file name occurs in both train/ and test/, each of them has its own numbering.
    is_renumbered = len(set(paths.values())) < len(paths)
    members, prefixes, ambiguous = defaultdict(list), dict[str, str](), set()
    for name, parts in fields.items():
        length = _find_id_length(parts) or (0 if depth is None else depth + 1)
        prefix = "".join(parts[: length or None]).rstrip(SEPARATORS) if length or has_leading_time_points else name
        if length and is_renumbered and "/" not in "".join(parts[length - 1 :]):
            prefix = f"{name.rpartition('/')[0]}/{prefix.rpartition('/')[2]}".lstrip("/")
        members[key := prefix.casefold()].append(name)
        prefixes.setdefault(key, prefix)
        if length and parts[length:] and not (REPEAT_FIELD.match(parts[length]) or ID_FIELD.match(parts[length - 1])):
            ambiguous.add(key)
    directories = _find_exclusive_directories(members, paths)
    return [
        NameGroup(
            directories.get(key) or (prefixes[key] if group[1:] else group[0]),
            group,
            key in ambiguous and len(group) > 1,
        )
        for key, group in members.items()
    ]


def describe_ambiguous_groups(groups: Iterable[NameGroup]) -> list[str]:
    """Return a warning if any of `groups` is ambiguous."""
    if not (ambiguous := [group for group in groups if group.is_ambiguous]):
        return []
    example, case_count = ambiguous[0], sum(len(group.names) for group in ambiguous)
    return [
        f"The case names are ambiguous, so the coarser grouping is used: {case_count} scans count as "
        f"{len(ambiguous)} patient(s), such as {example.names[0]} and {example.names[1]} as {example.patient}. "
        "If they are different patients, give --patients."
    ]


def _split_fields(path: str) -> list[str]:
    """Split `path` into fields. A date is a field of its own only if a time point, frame or slice follows it."""
    excluded = {index + 1 for match in INDIVISIBLE_TEXT.finditer(path) for index in range(*match.span())}
    boundaries = (match.start() for match in FIELD_BOUNDARY.finditer(path))
    indices = [index for index in boundaries if index not in excluded or REPEAT_FIELD.match(path, index)]
    return [path[start:end] for start, end in pairwise([0, *indices, len(path)]) if start < end]


def _strip_shared_directories(names: Iterable[str]) -> dict[str, str]:
    """Remove from `names` the subset directories, such as train/, and the leading directories common to all."""
    parents = {name: name.split("/")[:-1] for name in names}
    subsets = {part for part in set().union(*parents.values()) if infer_subset([part])}
    parents = {name: [part for part in parts if part not in subsets] for name, parts in parents.items()}
    levels = zip(*filter(None, parents.values()), strict=False)
    shared = takewhile(lambda level: len(set(level)) == 1 and not ID_FIELD.match(level[0]), levels)
    depth = len(list(shared))
    return {name: "/".join([*parts[depth:], name.rpartition("/")[2]]) for name, parts in parents.items()}


def _has_leading_time_points(all_fields: Collection[Fields], may_be_slices: bool) -> bool:
    """Return whether the patient comes second in all names, as in visit1/p1 and visit2/p1."""
    if not all(fields[1:] and TIME_POINT_FIELD.match(fields[0]) for fields in all_fields):
        return False
    first, second = ({fields[level] for fields in all_fields} for level in (0, 1))
    return all(map(ID_FIELD.match, second)) or (not may_be_slices and len(second) >= len(first))


def _find_id_length(fields: Fields) -> int:
    """Return the field count up to an explicit ID that a repeat follows, as in case001_frame01, or else 0."""
    length = next((index for index, field in enumerate(fields, start=1) if ID_FIELD.match(field)), 0)
    return length if any(map(REPEAT_FIELD.match, fields[length:])) else 0


def _is_patient_level(all_fields: Collection[Fields], level: int, may_be_slices: bool) -> bool:
    """Return whether the fields at the index `level` identify patients, and not sites or the dataset."""
    nested = [fields for fields in all_fields if len(fields) > level + 1]
    values = {fields[level] for fields in nested}
    counts = Counter("".join(fields[: level + 1]) for fields in nested)
    if not values or _is_majority(map(SITE_FIELD.match, values)):
        return False
    is_numbered = _is_majority(map(_has_digit, values))
    complete_names = {"".join(fields) for fields in all_fields}
    if is_numbered and any(prefix[:-1] in complete_names for prefix in counts):  # a01 and a01_2
        return True
    if len(values) == 1:
        return False
    if _is_majority(REPEAT_FIELD.match(fields[level + 1]) for fields in nested):
        return True
    is_small = median(counts.values()) <= MAX_VOLUMES_PER_PATIENT
    if is_numbered:
        return len(counts) >= MIN_PATIENT_COUNT or is_small or may_be_slices
    if _are_class_directories(values) or _is_majority(_starts_with_patient(fields[level + 1 :]) for fields in nested):
        return False
    # In a site's directory, the volumes have IDs of their own, which no other directory repeats.
    remainders = {"".join(fields[level + 1 :]).removeprefix(fields[level][:-1]) for fields in nested}
    has_repeated_names = len(remainders) < len(nested)
    if len(counts) < MIN_PATIENT_COUNT:
        return may_be_slices and (has_repeated_names or all(map(str.isdigit, remainders)))
    return is_small or may_be_slices or has_repeated_names


def _are_class_directories(fields: Collection[str]) -> bool:
    """Return whether at least a third of `fields` name a diagnosis, as benign/ does. The rest are then classes too."""
    return 3 * sum(bool(CLASS_DIRECTORY.search(field)) for field in fields) >= len(fields)


def _starts_with_patient(fields: Fields) -> bool:
    """Return whether `fields` start with an ID that has its own files, as in p1/ct and 0042/visit1."""
    return len(fields) > 1 and bool(
        ID_FIELD.match(fields[0]) or (_has_digit(fields[0]) and TIME_POINT_FIELD.match(fields[1]))
    )


def _find_exclusive_directories(members: Mapping[str, Sequence[str]], paths: Mapping[str, str]) -> dict[str, str]:
    """Return each group's top directory by key, if every such directory holds exactly one group."""
    pairs = {(key, paths[name].split("/")[0]) for key, group in members.items() for name in group if "/" in paths[name]}
    directories = dict(pairs)
    return directories if len(pairs) == len(set(directories.values())) >= MIN_PATIENT_COUNT else {}


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def _is_majority(results: Iterable[object]) -> bool:
    flags = list(map(bool, results))
    return 2 * sum(flags) > len(flags)
