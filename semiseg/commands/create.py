"""`semiseg new`: plans a bundle for a user's dataset."""

import shlex
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from common.base.errors import InputError
from common.base.output_directory import require_empty_directory
from common.datasets.case import Split, group_by_patient
from common.datasets.index import DatasetIndex, index_dataset
from common.datasets.overview import collect_dataset_warnings, describe_dataset, format_overview
from common.datasets.planner import DEFAULT_MINUTES
from common.datasets.splitting import FOLD_COUNT
from semiseg.bundle.unplanned import write_unplanned_bundle
from semiseg.commands.check import index_with_patient_table
from semiseg.commands.planning import DEFAULT_METHOD, PlanningOptions, plan_dataset
from semiseg.methods.registry import get_method


def new(
    bundle: str | PathLike[str],
    dataset_dir: str | PathLike[str] | None = None,
    method: str = DEFAULT_METHOD,
    classes: str | Sequence[str] = (),
    validation_cases: str | Sequence[str] = (),
    test_cases: str | Sequence[str] = (),
    patients: str | PathLike[str] | None = None,
    num_labeled: int | str | None = None,
    max_minutes: float | str = DEFAULT_MINUTES,
    encoder_weights: str | PathLike[str] | None = None,
) -> Path:
    """Write a bundle that is planned for a dataset, and print each planning choice.

    Args:
        bundle: A new or empty directory.
        dataset_dir: The dataset. With `classes` but no labels, the bundle's first training run creates the plan.
        method: The name of the semi-supervised method.
        classes: The names of the foreground classes, in ascending order of label value.
        validation_cases: The cases that select the checkpoint.
        test_cases: The cases that are held out and scored.
        patients: A table with the columns case and patient.
        num_labeled: The number of patients whose labels are used.
        max_minutes: The training time to plan for.
        encoder_weights: A pretrained ResNet-18 for a 2D plan: a name on the Hugging Face Hub, such as
            timm/resnet18.a1_in1k, or a .safetensors file.
    """
    directory, root = Path(bundle).expanduser(), Path(dataset_dir or "DIR").expanduser()
    get_method(method)  # Rejects an unknown method before any scan is read.
    require_empty_directory(directory)
    options = PlanningOptions.validate_values(
        {"classes": classes, "max_minutes": max_minutes, "encoder_weights": encoder_weights}
    )
    names = options.class_names
    if dataset_dir is None or (names and _lacks_labels(index_dataset(root))):
        planning_values = (validation_cases, test_cases, patients, num_labeled, encoder_weights)
        if any(planning_values) or options.max_minutes != DEFAULT_MINUTES:
            raise InputError(
                "validation_cases, test_cases, patients, num_labeled, max_minutes, encoder_weights: "
                "these need data with labels."
            )
        write_unplanned_bundle(directory, method, names)
        print("The first training will plan the bundle. Next:")
        print(" ", shlex.join(["semiseg", "serve", str(directory), "--studies", str(root)]))
        return directory
    index, patient_groups = index_with_patient_table(root.absolute(), patients)
    requested = {"validation_cases": validation_cases, "test_cases": test_cases, "num_labeled": num_labeled}
    planned = plan_dataset(index, options, requested | {"patients": patient_groups})
    planned.write_bundle(directory, method)

    print(*format_overview(describe_dataset(index, planned.statistics, planned.classes)), sep="\n")
    warnings = collect_dataset_warnings(index, planned.statistics, planned.classes)
    print(*(f"Warning: {warning}\n" for warning in warnings), sep="")
    print(*planned.describe_choices(), sep="\n")
    print(f"\n{_describe_split(planned.split)}")
    print(f"Training takes about {options.max_minutes:g} minutes: max_minutes sets its length.")
    print(f"Next:\n  {shlex.join(['semiseg', 'train', str(directory), '--dataset_dir', str(root)])}")
    return directory


def _lacks_labels(index: DatasetIndex) -> bool:
    return not index.errors and not any(case.label for case in index.cases)


def _describe_split(split: Split) -> str:
    labeled, _, validation, test = (len(group_by_patient(cases)) for cases in split.subsets.values())
    text = f"Training uses the labels of {labeled} patient(s), and {len(split.unlabeled)} unlabelled scans."
    if validation:
        text += f" {validation} validation patient(s) choose the model."
    if not test:
        folds = f" --fold 0 to {min(labeled, FOLD_COUNT) - 1} cross-validates." if labeled > 1 else ""
        return f"{text}\nNo patient is held out, so there will be no scores.{folds}"
    return f"{text}\n{test} patient(s) are held out and scored. --fold all trains on every label."
