"""The split and install policy of `split: studies`, which the Train buttons of both apps use."""

import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from common.base.errors import InputError
from common.data.cache import CachedDataset
from common.datasets.case import Case, Split
from common.datasets.discovery.patients import find_case
from common.datasets.splitting import HoldoutOptions
from common.runtime import distributed
from common.runtime.serialization import Weights
from common.schemas.bundle_paths import INSTALLED_WEIGHTS, TRAIN_CONFIG
from common.schemas.results import MODEL_FILENAME, RUNS_DIRECTORY, read_run_record
from common.settings import TrainingSettings
from common.training.run_directory import RunDirectory
from semiseg.config.split_policy import SplitPolicy
from semiseg.label.classes import read_class_names
from semiseg.label.studies import VALIDATION, Studies

VALIDATION_FILENAME = "validation.json"

logger = logging.getLogger("semiseg")


def read_bundle_patient_groups(bundle: Path) -> tuple[tuple[str, ...], ...]:
    """Read the setting `patients` of `bundle`, for use before a round has resolved its settings."""
    config = ConfigParser.load_config_file(bundle / TRAIN_CONFIG)
    recipe = config.get("recipes", {}).get(config.get("default_recipe"), {})
    return HoldoutOptions.validate_values({"patients": config.get("patients") or recipe.get("patients") or ()}).patients


def _find_test_patients(cases: Sequence[Case], names: Sequence[str]) -> set[str | None]:
    patients = set()
    for name in names if cases else ():
        with suppress(InputError):  # The bundle may have been planned for another directory.
            patients.add(find_case(cases, name, "test_cases").patient)
    return patients


def split_by_assignment(studies: Studies, cases: Sequence[Case], usable: Sequence[Case], trained_on: set[str]) -> Split:
    """Split the `usable` subset of `cases` by the assignments in `studies`. No case in `trained_on` validates."""
    labeled = [case for case in usable if case.label]
    assignments = studies.assign_subsets(cases, labeled, trained_on)
    assigned = [case for case in labeled if assignments[case.name] == VALIDATION]
    if leaked := [case.name for case in assigned if case.name in trained_on]:
        logger.warning("Excluded from validation, because the weights were trained on them: %s", ", ".join(leaked))
    validation = [case for case in assigned if case.name not in trained_on]
    held_out = {case.patient for case in validation}
    remaining = [case for case in usable if case.patient not in held_out]
    if not (training := [case for case in remaining if case.label]):
        raise InputError(f"No study in {studies.root} has a usable label for training. Submit one first.")
    return Split(training, [case for case in remaining if not case.label], validation, [], is_listed=False)


class StudiesPolicy(SplitPolicy):
    """The policy of `split: studies`: each active-learning round continues from the installed weights."""

    def get_defaults(self, bundle_root: Path) -> dict[str, Any]:
        """The seed exceeds that of every finished run, so an interrupted round resumes and a finished one does not."""
        records = [read_run_record(path.parent) for path in bundle_root.glob(f"{RUNS_DIRECTORY}/*/{MODEL_FILENAME}")]
        seeds = [record.seed if record else 0 for record in records]
        defaults = {"class_names": read_class_names(bundle_root), "seed": (max(seeds, default=-1) + 1) % 2**32}
        installed = bundle_root / INSTALLED_WEIGHTS
        return defaults | {"weights": installed} if installed.exists() else defaults

    def split_cases(self, settings: TrainingSettings, dataset: CachedDataset) -> Split:
        """Split the usable studies by assignment. Log and skip the others, so that one bad file blocks no round."""
        if settings.dataset_dir is None:
            raise InputError("dataset_dir: the split 'studies' needs a studies directory.")
        studies = Studies(settings.dataset_dir)
        cases, errors = studies.list_cases(settings.patients)
        test_patients = _find_test_patients(cases, settings.test_cases)
        fingerprints = set(settings.model.provenance.learnt_from if settings.model else ())
        usable, trained_on = [], set()
        for case in cases:
            if case.patient in test_patients:
                errors.append(f"{case.name} belongs to a patient in test_cases")
                continue
            try:
                is_loaded = case.label or settings.needs_unlabeled
                if is_loaded and fingerprints.intersection(dataset.load([case])[0].fingerprints):
                    trained_on.add(case.name)
                usable.append(case)
            except (InputError, PermissionError) as error:
                errors.append(str(error).splitlines()[-1].strip())
        for message in errors:
            logger.warning("Left out: %s.", message.rstrip("."))
        return split_by_assignment(studies, cases, usable, trained_on)

    def should_install(
        self, run_directory: RunDirectory, compute_dice: Callable[[Weights], float], settings: TrainingSettings
    ) -> bool:
        """Install the new weights unless their validation Dice is lower than that of the starting weights."""
        if settings.model is None:
            return True
        new_weights = distributed.run_on_main_process(Weights.load)(run_directory.path / MODEL_FILENAME)
        dice = {"before": compute_dice(settings.model), "after": compute_dice(new_weights)}
        distributed.run_on_main_process(run_directory.write_text)(VALIDATION_FILENAME, json.dumps(dice) + "\n")
        is_accepted = dice["after"] >= dice["before"]
        outcome = "" if is_accepted else " The new weights are worse, so the old ones are kept."
        logger.info("Validation Dice was %.4f before this round, and is %.4f after it.%s", *dice.values(), outcome)
        return is_accepted
