"""Active learning: ranks the unlabelled studies and reserves one for each request."""

import logging
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from common.base.errors import InputError
from common.datasets.case import Case
from common.transforms.preprocessing import Item
from semiseg.label.first_samples import FirstSamples
from semiseg.label.model import Model, ServedModel
from semiseg.label.studies import Studies, edit_json_state, get_file_signature, read_json_state

# Increment this when the quality score changes, so that cached scores are computed again.
SCORE_VERSION = 2
RESERVATION_SECONDS = 24 * 3600
# The client IDs of annotators who have set no name.
ANONYMOUS_IDS = (None, "", "user-xyz")

logger = logging.getLogger("semiseg")


@dataclass(frozen=True)
class UncertaintyCache:
    """The uncertainty of each unlabelled study, cached in `path` by model digest and file signature."""

    path: Path
    studies: Studies
    served: ServedModel

    @cached_property
    def first_samples(self) -> FirstSamples:
        return FirstSamples(self.studies, self.served.bundle)

    def refresh_scores(self) -> None:
        """Score the stale studies, in descending order of previous uncertainty. Stop if the model changes."""
        model, cached = self.served.get_current(), read_json_state(self.path)
        stale = [case for case in self._list_unlabeled() if not _is_fresh(cached.get(case.name), case, model.digest)]
        for case in sorted(stale, key=lambda case: -cached.get(case.name, {}).get("uncertainty", 0)):
            if self.served.get_current() is not model:
                return
            entry: dict[str, Any] = _identify_score(case, model.digest)
            try:
                entry["uncertainty"] = estimate_uncertainty(model, model.load_scan(case.image))
            except (InputError, OSError, RuntimeError) as error:  # RuntimeError includes out-of-memory errors.
                entry["error"] = str(error)
                logger.warning("%s is not offered for labelling: %s", case.name, error)
            with edit_json_state(self.path) as scores:
                scores[case.name] = entry

    def rank_studies(self) -> list[dict[str, Any]]:
        """Return the usable unlabelled studies, ordered by current score, then by stale score, then at random.

        While no study has a score, they are in the order of `semiseg select`.
        """
        digest, cached, samples = None, read_json_state(self.path), []
        with suppress(InputError):  # Labelling continues without a model.
            digest = self.served.get_current().digest
        for case in self._list_unlabeled():
            entry = cached.get(case.name, {})
            is_fresh = _is_fresh(entry, case, digest)
            if not (is_fresh and "error" in entry):
                samples.append({"id": case.name, "uncertainty": entry.get("uncertainty"), "is_current": is_fresh})
        random.shuffle(samples)
        if all(sample["uncertainty"] is None for sample in samples):
            sample_by_id = {sample["id"]: sample for sample in samples}
            return [sample_by_id[name] for name in self.first_samples.sort_studies(list(sample_by_id))]
        return sorted(samples, key=lambda sample: (sample["is_current"], sample["uncertainty"] or 0), reverse=True)

    def _list_unlabeled(self) -> list[Case]:
        return [case for case in self.studies.list_cases()[0] if not case.label]


def estimate_uncertainty(model: Model, item: Item) -> float:
    """Return 1 minus the quality that prediction reports for the mask that `model` gives the loaded `item`."""
    return 1 - model.segment_scan(item)[1].quality


def _identify_score(case: Case, digest: str | None) -> dict[str, Any]:
    return {"model": digest, "file": get_file_signature(case.image), "version": SCORE_VERSION}


def _is_fresh(entry: dict[str, Any] | None, case: Case, digest: str | None) -> bool:
    return bool(entry and _identify_score(case, digest).items() <= entry.items())


def reserve_study(studies: Studies, candidates: Sequence[str], annotator: object) -> str | None:
    """Reserve the first unreserved study in `candidates` for `annotator`, and return its name.

    If there is none, take the oldest reservation that has expired or belongs to `annotator`. Slicer's default name is
    the same for all annotators, so anonymous requests also reserve a study.
    """
    with edit_json_state(studies.state_directory / "handed_out.json") as reservations:
        available = [name for name in candidates if name not in reservations] or [
            name
            for name in sorted(candidates, key=lambda name: reservations[name]["time"])
            if time.time() - reservations[name]["time"] > RESERVATION_SECONDS
            or (annotator not in ANONYMOUS_IDS and annotator == reservations[name]["annotator"])
        ]
        if available:
            reservations[available[0]] = {"annotator": annotator, "time": time.time()}
    return available[0] if available else None
