"""Finding the scans that a mask's name can refer to, in constant time per mask."""

import re
from collections import defaultdict
from collections.abc import Iterable

from common.datasets.discovery.sources import PairingKey, SourceFile

# If more scans than this have a mask's file name, their directories are not compared one by one.
MAX_COMPARED_SCANS = 64

Candidates = tuple[list[SourceFile], PairingKey]  # With the words of the mask's name that name its structure.


def has_instance_number(mask: SourceFile, scan: SourceFile) -> bool:
    """Return whether `mask` ends in a number that counts the masks of `scan`, as in x_mask_2 or x/lesion_2."""
    if mask.instance_group in (None, mask.full_name.casefold()):
        return False
    # The number in p1/mask_2 may refer to a missing p1/image_2 instead.
    return mask.key[: len(scan.key)] == scan.key or not _is_numbered(scan)


def _is_numbered(scan: SourceFile) -> bool:
    return _get_final_number(scan) is not None and scan.file_key[-1] not in ("t1", "t2")


def _get_final_number(source: SourceFile) -> int | None:
    match = re.search(r"\d+$", source.file_key[-1] if source.file_key else "")
    return int(match[0]) if match else None


class ScanLookup:
    """The `scans` of a dataset, indexed by the parts of their names."""

    def __init__(self, scans: Iterable[SourceFile]) -> None:
        self._by_name: dict[str, list[SourceFile]] = defaultdict(list)
        self._by_key: dict[PairingKey, list[SourceFile]] = defaultdict(list)
        self._by_prefix: dict[PairingKey, list[SourceFile]] = defaultdict(list)
        self._by_file: dict[tuple[PairingKey, str], list[SourceFile]] = defaultdict(list)  # With a directory word.
        self._by_number: dict[tuple[PairingKey, int | None], list[SourceFile]] = defaultdict(list)
        self._directory_keys: set[PairingKey] = set()
        for scan in scans:
            self._by_name[scan.name].append(scan)
            self._by_key[scan.key].append(scan)
            self._by_number[scan.directory_key, _get_final_number(scan)].append(scan)
            self._directory_keys.add(scan.directory_key)
            for word in {"", *scan.directory_key}:
                self._by_file[scan.file_key, word].append(scan)
            for length in range(len(scan.key) + 1):
                self._by_prefix[scan.key[:length]].append(scan)

    def find_candidates(self, mask: SourceFile) -> Candidates:
        """Return the scans that `mask` matches by the strictest rule that gives any."""
        if matches := self._by_name.get(mask.name) or self._by_key.get(mask.key) or self._by_prefix.get(mask.key):
            return matches, ()
        if mask.structure is not None:
            return [], ()
        if found := self._match_name_prefix(mask) or self._match_file_name(mask) or self._match_number(mask):
            return found
        siblings = self._by_prefix.get(mask.directory_key, []) if mask.directory_key else []
        if len(siblings) != 1 or ("".join(mask.filename_words).isdigit() and _is_numbered(siblings[0])):
            return [], ()  # p1/mask_2 does not label p1/slice_1.
        return siblings, mask.filename_words

    def _match_name_prefix(self, mask: SourceFile) -> Candidates | None:
        """Match x_liver, x/liver or x_mask_2 with the scan x."""
        for length in range(len(mask.key) - 1, 0, -1):
            if matches := self._by_key.get(mask.key[:length]):
                prefix, suffix = mask.key[:length], mask.key[length:]
                words = tuple(word for word in suffix if word not in prefix)
                if length > len(mask.directory_key) and words[-1:] == suffix[-2:-1] and suffix[-1].isdigit():
                    words += suffix[-1:]  # The structure in case_1_rib_1 is rib_1.
                if not "".join(words).isdigit() or (len(suffix) == 1 and has_instance_number(mask, matches[0])):
                    return matches, words
        return None

    def _match_file_name(self, mask: SourceFile) -> Candidates | None:
        """Match liver/x or x with ct/x, and masks/p1/x with ct/p1/x but not with ct/p2/x."""
        groups = [self._by_file.get((mask.file_key, word)) for word in (*mask.directory_key, "")]
        matches = min(filter(None, groups), key=len, default=[]) if mask.file_key else []
        if not matches:
            return None
        if len(matches) <= MAX_COMPARED_SCANS:
            shared_counts = [len({*scan.directory_key} & {*mask.directory_key}) for scan in matches]
            matches = [scan for scan, count in zip(matches, shared_counts, strict=True) if count == max(shared_counts)]
        words = tuple(word for word in mask.directory_key if word not in matches[0].key)
        # p2/ct_seg does not label p1/ct, and bob/1_mask does not label ann/1 if bob has scans.
        is_other_patient = any(map(str.isdigit, "".join(words))) or (
            words and mask.directory_key in self._directory_keys and not mask.mask_directory
        )
        return None if is_other_patient else (matches, words)

    def _match_number(self, mask: SourceFile) -> Candidates | None:
        """Match p1/mask_07 with p1/slice_7, if the directory has several scans."""
        is_number = len(mask.file_key) == 1 and mask.file_key[0].isdecimal()
        matches = self._by_number.get((mask.directory_key, int(mask.file_key[0]))) if is_number else None
        return (matches, ()) if matches and len(self._by_prefix[mask.directory_key]) > 1 else None
