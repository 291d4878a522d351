"""Checks against data leakage: the cases to be scored must be held out."""

import logging
from collections.abc import Container, Mapping, Sequence

from common.base.errors import InputError
from common.data.cache import PreprocessedCase
from common.datasets.published.splits import DUPLICATE_CASE_IDS, FOLDS_WITH_DUPLICATE
from common.datasets.splitting import Exposure
from common.schemas.provenance import Provenance

logger = logging.getLogger("semiseg")

DatasetSubsets = dict[str, list[PreprocessedCase]]


class InitialWeightsLeakageError(InputError):
    """The initial weights of a run have used the label of one of its validation or test cases."""


def remove_held_out_duplicates(subsets: DatasetSubsets) -> DatasetSubsets:
    """Return `subsets` without the training patients that have a duplicate of a validation or test scan."""
    training = subsets["labeled"] + subsets["unlabeled"]
    held_out = {digest for case in subsets["validation"] + subsets["test"] for digest in case.fingerprints}
    held_out |= {DUPLICATE_CASE_IDS[case_id] for case_id in held_out & DUPLICATE_CASE_IDS.keys()}
    retained = {case.name for case in filter_unseen_patients(training, held_out)}
    if duplicates := [case.name for case in training if case.name not in retained]:
        logger.info("Excluded from training, as duplicates of held-out patients: %s", ", ".join(duplicates))
    filtered = {name: [case for case in subsets[name] if case.name in retained] for name in ("labeled", "unlabeled")}
    if not filtered["labeled"]:
        raise InputError.from_messages("Every labelled training scan is a duplicate of a held-out scan", duplicates)
    return subsets | filtered


def get_seen_fingerprints(provenance: Provenance) -> dict[str, str]:
    """Map each fingerprint in `provenance` to the reason why its scan must not be scored."""
    validation = dict.fromkeys(provenance.chosen_on, "was a validation case that selected these weights")
    return validation | dict.fromkeys(
        provenance.learnt_from, "is of a patient whose label these weights were trained on"
    )


def describe_unknown_cases(provenance: Provenance) -> list[str]:
    """Return the summary's note if `provenance` lacks the fingerprints of some training scans."""
    note = (
        "These weights come from another program's checkpoint, so their training cases are unknown. "
        "The scored cases may have trained or selected it."
    )
    return [note] if provenance.has_unknown_cases else []


def measure_exposures(
    cases: Sequence[PreprocessedCase], provenance: Provenance, fold: int | str | None = None
) -> dict[str, Exposure]:
    """Return how much the weights with `provenance` have seen of each case. A published `fold` keeps its duplicate."""
    exposures = dict.fromkeys(provenance.seen_unlabeled, Exposure.IMAGE)
    exposures |= dict.fromkeys(get_seen_fingerprints(provenance), Exposure.LABEL)

    def measure_case(case: PreprocessedCase) -> Exposure:
        keys = case.fingerprints
        if duplicate_id := DUPLICATE_CASE_IDS.get(case.published_id or ""):
            keys = keys[1:] if fold in FOLDS_WITH_DUPLICATE else [*keys, duplicate_id]
        return max(exposures.get(key, Exposure.NONE) for key in keys)

    return {case.name: measure_case(case) for case in cases}


def separate_seen_patients(
    cases: Sequence[PreprocessedCase], provenance: Provenance, fold: int | str | None
) -> tuple[list[PreprocessedCase], list[PreprocessedCase]]:
    """Return the `cases` of the patients whom the weights with `provenance` have never seen, and the others."""
    exposures = measure_exposures(cases, provenance, fold)
    return _partition_by_patient(cases, [case for case in cases if exposures[case.name]])


def check_held_out(cases: Sequence[PreprocessedCase], seen: Mapping[str, str], fold: int | str | None) -> list[str]:
    """Raise `InputError` for `cases` with a fingerprint in `seen`. Return warnings on the duplicate of a `fold`."""
    warnings, errors = [], []
    for case in cases:
        duplicate_id, fingerprints = DUPLICATE_CASE_IDS.get(case.published_id or ""), case.fingerprints
        if duplicate_id and fold in FOLDS_WITH_DUPLICATE:
            warnings.append(f"{case.name} is also in the published fold's training list, under another id.")
            fingerprints.remove(case.fingerprint)  # Crops of the original files are equal, so only the ids differ.
        elif duplicate_id and duplicate_id in seen:
            errors.append(f"{case.name}, under another id, {seen[duplicate_id]}")
        errors += [f"{case.name} {seen[digest]}" for digest in fingerprints if digest in seen][:1]
    if errors:
        raise InputError.from_messages("These cases are not held out, so scoring them would be data leakage", errors)
    return warnings


def check_initial_weights(subsets: DatasetSubsets, provenance: Provenance, fold: int | str | None) -> None:
    """Raise `InitialWeightsLeakageError` unless the weights with `provenance` allow the held-out cases of `subsets`.

    A case that selected these weights may be a validation case again, but not a test case.
    """
    seen = get_seen_fingerprints(provenance)
    try:
        check_held_out(subsets["validation"], {key: seen[key] for key in provenance.learnt_from}, fold=None)
        check_held_out(subsets["test"], seen, fold)
    except InputError as error:
        raise InitialWeightsLeakageError(str(error)) from None


def filter_unseen_patients(cases: Sequence[PreprocessedCase], seen: Container[str]) -> list[PreprocessedCase]:
    """Return the `cases` of the patients who have no fingerprint in `seen`."""
    return _partition_by_patient(cases, [case for case in cases if any(key in seen for key in case.fingerprints)])[0]


def _partition_by_patient(
    cases: Sequence[PreprocessedCase], seen_cases: Sequence[PreprocessedCase]
) -> tuple[list[PreprocessedCase], list[PreprocessedCase]]:
    """Return the `cases` that share no patient with `seen_cases`, and the others."""
    patients = {case.patient or case.name for case in seen_cases}
    unseen = [case for case in cases if (case.patient or case.name) not in patients]
    return unseen, [case for case in cases if (case.patient or case.name) in patients]
