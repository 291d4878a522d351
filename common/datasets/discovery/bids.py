"""Matching the masks in a BIDS dataset's derivatives directory with its raw scans, by the entities in their names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from common.datasets.discovery.sources import SourceFile
from common.io.image import MASK_WORD_PATTERN

MASK_SUFFIX_PATTERN = rf"{MASK_WORD_PATTERN}|dseg|msk|roi|manual"
# These entities describe a derived file, and not the acquisition that it was derived from.
DERIVED_ENTITIES = ("label", "desc", "space", "res", "seg", "atlas")


def resolve_derivatives(sources: Sequence[SourceFile]) -> tuple[list[SourceFile], list[SourceFile]]:
    """Name each derived mask in `sources` after its raw scan. Return the sources to pair, and the unused ones.

    The unused sources are other versions of the raw scans: derived images and the files in sourcedata.
    """
    raw_scans = defaultdict(list)
    for source in sources:
        if not source.is_mask and not _is_below(source, "derivatives", "sourcedata"):
            raw_scans[_parse_entities(source).get("sub")].append(source)
    raw_scans.pop(None, None)
    if not raw_scans:
        return list(sources), []
    retained, unused = [], []
    for source in sources:
        subject = _parse_entities(source).get("sub")
        if _is_below(source, "sourcedata"):
            unused.append(source)
        elif not (subject and _is_below(source, "derivatives")):
            retained.append(source)
        elif _is_mask(source):
            retained.append(_name_after_scan(replace(source, is_mask=True), raw_scans.get(subject, [])))
        else:
            unused.append(source)
    return retained, unused


def _is_below(source: SourceFile, *directories: str) -> bool:
    return any(name.casefold() in directories for name in source.full_name.split("/")[:-1])


def _get_tokens(source: SourceFile) -> list[str]:
    return source.name.rpartition("/")[2].split("_")


def _parse_entities(source: SourceFile) -> dict[str, str]:
    return {key: value for key, _, value in (token.partition("-") for token in _get_tokens(source)) if value}


def _is_mask(source: SourceFile) -> bool:
    words = _get_tokens(source)[-1].casefold().split("-")
    return "probseg" not in words and bool(
        source.is_mask or any(re.fullmatch(MASK_SUFFIX_PATTERN, word) for word in words)
    )


def _name_after_scan(mask: SourceFile, scans: Sequence[SourceFile]) -> SourceFile:
    """Give `mask` the name of the one of `scans` that it labels, or the common name of several channels."""
    entities, tokens = _parse_entities(mask), _get_tokens(mask)
    acquisition = {key: value for key, value in entities.items() if key not in DERIVED_ENTITIES}
    scans = [
        scan
        for scan in scans
        if all(acquisition.get(key, value) == value for key, value in _parse_entities(scan).items())
    ]
    references = {*tokens, entities.get("space")}
    scores = {
        scan: (
            len(references.intersection(_get_tokens(scan))),
            scan.path.parent.name == mask.path.parent.name,
            -len(_get_tokens(scan)) * (_get_tokens(scan)[-1] in references),
        )
        for scan in scans
    }
    best = [scan for scan in scans if scores[scan] == max(scores.values())]
    names = {scan.name if len(best) == 1 else scan.name.rpartition("_")[0] for scan in best}
    if len(names) != 1:
        return mask
    extra_tokens = [token for token in tokens if token not in _get_tokens(best[0])]
    if unmatched := [token for token in extra_tokens if re.fullmatch(r"(?:ses|run|acq)-.+|T[12]w|FLAIR", token)]:
        # The scan that it was drawn on is missing, and another scan of the subject must not replace it.
        return replace(mask, name="/".join(["derivatives", *unmatched, mask.full_name]), structure="")
    words = [
        word for token in extra_tokens if token.partition("-")[0] not in ("space", "res") for word in token.split("-")
    ]
    description = [word for word in words if not re.fullmatch(f"{MASK_SUFFIX_PATTERN}|desc", word, re.IGNORECASE)]
    structure = entities.get("label") or "_".join(description)
    return replace(mask, name=names.pop(), structure=structure.casefold())
