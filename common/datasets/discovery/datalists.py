"""Parsing MONAI datalists, and the "dataset" key of nnU-Net's dataset.json."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import Any

from common.base.errors import InputError
from common.datasets.case import Case
from common.datasets.discovery.description import METADATA_KEY_PATTERN, normalize_key, parse_integer
from common.io.image import MASK_WORD_PATTERN
from common.io.readers import get_suffix

# Each pattern matches keys after `normalize_key`.
SUBSET_KEY_PATTERNS = {
    "training": r"train(?:ing)?|label+ed",
    "unlabeled": r"unlabel+ed",
    "validation": r"val(?:id|idate|idation)?",
    "test": r"test(?:ing)?",
}
SUBSET_KEY_SUFFIX_PATTERN = r"(?:set|data|files|cases|list)?"
ENTRY_KEY_PATTERNS = {
    "image": r"(?:images?|imgs?|scans?|volumes?)(?:path|file|filename)?",
    "label": rf"(?:{MASK_WORD_PATTERN}|lbl|lab|msk)(?:path|file|filename)?",
    "fold": r"fold",
    "patient": r"(?:patient|subject)(?:id)?",
}
MAX_NAME_DEPTH = 8


@dataclass
class Datalist:
    """The content of a datalist.

    Args:
        subsets: The "training", "validation" and "test" cases.
        folds: The cross-validation fold of each image whose entry has one.
        errors: Keys that are not understood and that name files which training would miss.
        warnings: The other keys that are not understood.
    """

    subsets: dict[str, list[Case]]
    folds: dict[Path, int] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def is_datalist(path: Path) -> bool:
    """Search the raw text of `path`, so that a datalist with a syntax error is reported and not skipped."""
    pattern = rb'"\s*train(ing)?[\w -]{0,6}"\s*:\s*\[\s*[\]{"]|"dataset"\s*:\s*\{\s*"[^"]*"\s*:\s*\{'
    return bool(re.search(pattern, path.read_bytes().replace(b"\0", b""), re.IGNORECASE))


def overrides_directories(content: Mapping[str, Any]) -> bool:
    """Return whether `content` has nnU-Net's "dataset" key, or a labelled validation or test entry."""
    for key, entries in content.items():
        if _is_case_table(key, entries):
            return True
        if _find_subset(key) in ("validation", "test") and isinstance(entries, list):
            items = (item for entry in entries if isinstance(entry, dict) for item in entry.items())
            if any(_find_role(name) == "label" and value for name, value in items):
                return True
    return False


def read_json(path: Path) -> dict[str, Any]:
    """Read the JSON object in `path`. Any other JSON value gives an empty dictionary."""

    def create_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if repeated := [key for key, value in pairs if result[key] is not value and result[key] != value]:
            raise ValueError(f"the key {repeated[0]!r} occurs twice in one object, with different values")
        return result

    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=create_object)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    return content if isinstance(content, dict) else {}


def find_unknown_keys(content: Mapping[str, Any]) -> list[str]:
    """Return the top-level keys of `content` that name neither a subset nor known metadata."""
    return [key for key in content if not (_find_subset(key) or re.fullmatch(METADATA_KEY_PATTERN, normalize_key(key)))]


def parse_datalist(content: Mapping[str, Any], directory: Path, source: object) -> dict[str, list[Case]]:
    """Return the subsets of `content` as `read_datalist` does, and raise `InputError` for its errors."""
    datalist = read_datalist(content, directory, source)
    if datalist.errors:
        raise InputError.from_messages(f"{source} cannot be used", datalist.errors)
    return datalist.subsets


def read_datalist(content: Mapping[str, Any], directory: Path, source: object) -> Datalist:
    """Parse the datalist `content`, whose paths are relative to `directory`. Messages name `source`."""
    datalist = Datalist({"training": [], "validation": [], "test": []})
    entries = list(_iterate_entries(content, source))
    roles = _assign_roles([entry for _, _, entry, _ in entries], datalist, source)
    for subset, key, entry, name in entries:
        item = {
            roles[item_key]: value for item_key, value in entry.items() if item_key in roles and not _is_missing(value)
        }
        try:
            case = Case.from_item(item, directory)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{_format_entry_error(source, key)} (got {entry!r}).") from error
        patient = str(item["patient"]).strip() if "patient" in item else None
        datalist.subsets[subset].append(replace(case, name=name or case.name, patient=patient))
        if "fold" in item:
            if (fold := parse_integer(item["fold"])) is None:
                raise InputError(f"{source}: the fold of {case.image} must be an integer (got {item['fold']!r}).")
            datalist.folds[case.image] = fold
    for key in find_unknown_keys(content):
        if _contains_image_path(content[key]):
            fix = "Rename it to training, validation or test, or remove it"
            datalist.errors.append(f"{source}: the key {key!r} lists scans, but is not understood. {fix}")
        else:
            datalist.warnings.append(f"{source}: the key {key!r} is not understood, so it is not used")
    return replace(datalist, subsets=_make_names_unique(datalist.subsets, source))


def _is_missing(value: object) -> bool:
    """pandas writes NaN for an empty cell."""
    return value in (None, "") or (isinstance(value, float) and math.isnan(value))


def _find_subset(key: str) -> str | None:
    patterns = {subset: f"(?:{pattern}){SUBSET_KEY_SUFFIX_PATTERN}" for subset, pattern in SUBSET_KEY_PATTERNS.items()}
    return next((subset for subset in patterns if re.fullmatch(patterns[subset], normalize_key(key))), None)


def _find_role(key: str) -> str | None:
    normalized = normalize_key(key)
    return next((role for role, pattern in ENTRY_KEY_PATTERNS.items() if re.fullmatch(pattern, normalized)), None)


def _is_case_table(key: str, value: object) -> bool:
    return normalize_key(key) == "dataset" and isinstance(value, dict | list) and _contains_image_path(value)


def _contains_image_path(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_contains_image_path, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(get_suffix(Path(value)) or value.lower().endswith(".dcm"))


def _format_entry_error(source: object, key: str) -> str:
    return f"{source}: '{key}' must be a list of entries, each with an image and an optional label"


def _iterate_entries(content: Mapping[str, Any], source: object) -> Iterator[tuple[str, str, dict[str, Any], str]]:
    """Yield the subset, the top-level key, the entry and the explicit name, if any, of each case in `content`."""
    for key in sorted(content, key=lambda key: _find_subset(key) == "unlabeled"):
        entries = content[key] or []
        subset = "training" if _is_case_table(key, entries) else _find_subset(key)
        if subset is None or (key != subset and isinstance(entries, int | float)):  # "labeled": 8 is a count.
            continue
        if _is_case_table(key, entries) and isinstance(entries, dict):
            named_entries = [(name, _expand_variables(entry)) for name, entry in entries.items()]
        elif isinstance(entries, list | tuple):
            named_entries = [("", entry) for entry in entries]
        else:
            raise InputError(f"{_format_entry_error(source, key)}.")
        for name, entry in named_entries:
            if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
                raise InputError(f"{source}: a case name must be a relative path without '..' (got {name!r}).")
            entry = entry if isinstance(entry, dict) else {"image": entry}
            yield "training" if subset == "unlabeled" else subset, key, entry, name


def _expand_variables(value: Any) -> Any:
    """Expand the environment variables in the paths of `value`, as nnU-Net does."""
    if isinstance(value, dict):
        return {key: _expand_variables(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_expand_variables, value))
    return os.path.expandvars(value) if isinstance(value, str) else value


def _assign_roles(entries: Sequence[dict[str, Any]], datalist: Datalist, source: object) -> dict[str, str]:
    """Map the keys of `entries` to their roles, and add a message about each other key to `datalist`.

    A synonym that occurs beside the standard key, such as "mask" beside "label", has no role in any entry.
    """
    key_sets = dict.fromkeys(map(tuple, entries))
    roles = {key: role for keys in key_sets for key in keys if (role := _find_role(key))}
    secondary_keys: set[str] = set()
    for keys in key_sets:
        for role in ENTRY_KEY_PATTERNS:
            if len(synonyms := [key for key in keys if roles.get(key) == role]) > 1:
                if len(standard := [key for key in synonyms if normalize_key(key) == role]) != 1:
                    raise InputError(f"{source}: an entry has the keys {synonyms}. Name exactly one of them {role!r}.")
                secondary_keys.update(key for key in synonyms if key not in standard)
    roles = {key: role for key, role in roles.items() if key not in secondary_keys}
    label_keys = [key for key, role in roles.items() if role == "label"]
    for key in dict.fromkeys(key for keys in key_sets for key in keys if key not in roles):
        with_key = [entry for entry in entries if _contains_image_path(entry.get(key))]
        if with_key and not any(entry.get(label_key) for entry in with_key for label_key in label_keys):
            fix = "Rename it to 'image' or 'label', or remove it"
            datalist.errors.append(f"{source}: the entry key {key!r} names a file, but is not understood. {fix}")
        else:
            datalist.warnings.append(f"{source}: the entry key {key!r} is not understood, so it is not used")
    return roles


def _make_names_unique(subsets: dict[str, list[Case]], source: object) -> dict[str, list[Case]]:
    """Prefix the case names in `subsets` with parent directories until they are unique."""
    all_cases = [case for cases in subsets.values() for case in cases]
    file_counts = Counter(file for case in all_cases for file in {case.image, case.label or case.image})
    if duplicates := [str(file) for file, count in file_counts.items() if count > 1]:
        raise InputError.from_messages(f"{source} lists these files for more than one case", duplicates)

    def qualify_name(case: Case, depth: int) -> str:
        directories = [name for name in case.image.parent.parts if name not in ("..", case.image.anchor)]
        return "/".join([*directories[::-1][:depth][::-1], case.name])

    for depth in range(MAX_NAME_DEPTH + 1):
        names = Counter(qualify_name(case, depth) for case in all_cases)
        if len(names) == len(all_cases):
            return {key: [replace(case, name=qualify_name(case, depth)) for case in subsets[key]] for key in subsets}
    raise InputError(f"{source}: several images would be the case {names.most_common(1)[0][0]!r}. Rename or move one.")
