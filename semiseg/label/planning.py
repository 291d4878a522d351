"""Plans an unplanned bundle at the start of its first training run."""

import logging
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from common.base.errors import InputError
from common.base.output_directory import create_timestamped_directory, write_atomically
from common.datasets.case import Case
from common.datasets.splitting import SplitOptions
from common.datasets.statistics import CaseStatistics, analyze_cases
from common.schemas.bundle_paths import TRAIN_CONFIG
from common.schemas.results import RUNS_DIRECTORY
from semiseg.api import train
from semiseg.bundle.rendering import render_bundle
from semiseg.commands.planning import create_bundle_values, create_plan_for_host
from semiseg.config.monai_adapter import find_config_context, get_stock_app_settings
from semiseg.label.classes import convert_label_to_classes, read_class_names
from semiseg.label.rounds import read_bundle_patient_groups, split_by_assignment
from semiseg.label.studies import Studies

STUB_KEYS = ("first_day", "train", "validate", "imports", "run", "_meta_")

logger = logging.getLogger("semiseg")


def plan_and_train() -> Path:
    """Plan the bundle whose unplanned train.yaml calls this, then train it and return the run directory."""
    parser, bundle, _ = find_config_context()
    settings: dict[str, Any] = {key: parser.get_parsed_content(key) for key in parser.get() if key not in STUB_KEYS}
    settings |= get_stock_app_settings(parser) | {"split": "studies"}
    if not settings["dataset_dir"]:
        raise InputError("dataset_dir: this bundle has no plan yet. Name the studies directory to plan it for.")
    complete_plan(bundle, Studies(Path(str(settings["dataset_dir"])).expanduser()))
    return train(bundle, **settings, **{"train#trainer#max_epochs": parser.get("train#trainer#max_epochs")})


def complete_plan(bundle: Path, studies: Studies) -> None:
    """Plan an unplanned `bundle` for the training cases in `studies`. A planned bundle is not changed."""
    if not (stub := yaml.safe_load((bundle / TRAIN_CONFIG).read_bytes()).get("first_day")):
        return
    names, patients = read_class_names(bundle), read_bundle_patient_groups(bundle)
    cases = studies.list_cases(patients)[0]
    statistics = _analyze_usable_cases(cases, names)
    split = split_by_assignment(studies, cases, [entry.case for entry in statistics], set())
    statistics = [entry for entry in statistics if entry.case not in split.validation]
    if not any(entry.structures for entry in statistics):
        raise InputError("Every training label is empty, so there is nothing to learn.")
    proposal = create_plan_for_host(statistics)
    proposal.propose("label_values", list(range(len(names) + 1)), "the classes in order")
    proposal.propose("class_names", list(names), "as you gave them")
    split_options = SplitOptions(split="patients", patients=patients)
    values = create_bundle_values(stub["method"], proposal, split_options, statistics)

    backup = create_timestamped_directory(bundle / RUNS_DIRECTORY / "before-plan")
    shutil.copytree(bundle / "configs", backup / "configs")
    # train.yaml comes last, so that a bundle whose planning was interrupted is planned again.
    for name, text in sorted(render_bundle(values).items(), key=lambda file: file[0] == TRAIN_CONFIG):
        if name.startswith("configs/") or not (bundle / name).exists():
            with write_atomically(bundle / name) as temporary_path:
                temporary_path.write_text(text, encoding="utf-8")
    logger.info("Planned from %d labelled studies. %s explains each choice.", len(split.labeled), TRAIN_CONFIG)


def _analyze_usable_cases(cases: Sequence[Case], names: Sequence[str]) -> list[CaseStatistics]:
    """Return the readable cases with the most common dimensions and channel count. Training reports the others."""
    statistics, errors = [], []
    for result in analyze_cases(cases):
        try:
            if isinstance(result, InputError):
                raise result
            entry, loaded = result
            if loaded.label is not None:
                convert_label_to_classes(loaded.label, loaded.names, names, entry.case.label)
            statistics.append(entry)
        except InputError as error:
            errors.append(str(error))
    layouts = Counter((entry.channels, len(entry.size)) for entry in statistics if entry.case.label)
    if not layouts and errors:
        raise InputError.from_messages("No study has a usable label", errors)
    common_layout = max(layouts, key=layouts.__getitem__, default=None)
    return [entry for entry in statistics if (entry.channels, len(entry.size)) == common_layout]
