"""`semiseg segment`: check, plan, train and predict, in rounds that continue from each other."""

import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from common.base.errors import InputError
from common.base.hashing import compute_file_digest, compute_value_digest
from common.data.leakage import InitialWeightsLeakageError
from common.datasets.case import Case, list_files
from common.datasets.corrections import find_corrections
from common.datasets.discovery.patients import assign_patients
from common.datasets.discovery.sources import is_cine_series
from common.datasets.index import DatasetIndex, find_scans
from common.datasets.time_series import exclude_time_series, is_unlabeled_series
from common.io.mask_formats import check_output_format
from common.schemas.bundle_paths import TRAIN_CONFIG
from common.schemas.results import EXECUTION_SETTINGS, MODEL_FILENAME, read_run_record
from common.settings import PredictionSettings, TrainingSettings
from common.training.run_directory import RunMismatchError, install_weights
from semiseg.api import predict, train
from semiseg.commands.check import check, index_with_patient_table
from semiseg.commands.planning import DEFAULT_METHOD, PlanningOptions, plan_dataset
from semiseg.commands.segment.rounds import RoundDirectory, find_weights
from semiseg.methods.registry import get_method

SPLIT_SETTINGS = ("split", "validation_cases", "test_cases", "num_labeled", "patients")
HOLDOUT_SETTINGS = ("fold", "num_validation", "validation_cases", "test_cases")
PREDICTION_ONLY_SETTINGS = PredictionSettings.model_fields.keys() - TrainingSettings.model_fields.keys()


def segment(
    dataset_dir: str | PathLike[str],
    output_dir: str | PathLike[str],
    method: str | None = None,
    classes: str | Sequence[str] = (),
    patients: str | PathLike[str] | None = None,
    **settings: object,
) -> Path:
    """Train on a dataset with a few labels, and write a mask for each unlabelled scan.

    The same command resumes. After labels are added or masks in predictions/ are corrected, it starts a new round
    from the last model, and keeps the earlier round in rounds/.

    Args:
        dataset_dir: A directory of scans, some of which have labels.
        output_dir: The directory for bundle/, run/ and predictions/.
        method: The name of the semi-supervised method, by default admt.
        classes: The names of the foreground classes, in ascending order of label value.
        patients: A table with the columns case and patient.
        **settings: Any setting of training or prediction, such as max_minutes (20 by default) or output_format.

    Returns:
        `output_dir`, as an absolute path.
    """
    root = Path(dataset_dir).expanduser().absolute()
    directory = RoundDirectory(Path(output_dir).expanduser().absolute())
    get_method(method or DEFAULT_METHOD)
    if reserved := sorted(settings.keys() & {"bundle_root", "corrections_dir"}):
        raise InputError(f"{reserved[0]}: segment keeps this directory in output_dir. Remove the setting.")
    index, patient_groups = index_with_patient_table(root, patients)
    if not index.errors and not any(case.label for case in index.cases):
        command = shlex.join(["semiseg", "select", str(dataset_dir), "--count", "4"])
        raise InputError(f"dataset_dir: no scan in {root} has a label. To choose some to label, run: {command}")
    cases = _list_all_cases(root, index, patient_groups)
    _check_mask_format(str(settings.get("output_format", "nifti")), cases)
    settings = settings | ({"patients": tuple(map(tuple, patient_groups))} if patient_groups else {})
    options = PlanningOptions.select_from(settings | {"classes": classes})

    with directory.acquire(root):
        _check_initial_weights(directory, settings.get("weights"))
        _check_dataset(root, index, directory, patients)
        with _ensure_bundle(directory, index, method, options, settings):
            try:
                _train_round(directory, root, index, settings)
            except RunMismatchError:
                with directory.start_round():
                    weights = directory.find_initial_weights()
                    number = directory.get_round_number()
                    print(f"The data or settings have changed, so round {number} continues from {weights}.")
                    _train_round(directory, root, index, settings)
        if (directory.run / MODEL_FILENAME).exists():  # With pause_at, there is none yet.
            install_weights(directory.run / MODEL_FILENAME, directory.bundle / "models")
            _predict_unlabeled(directory, root, cases, settings)
    return directory.path


def _list_all_cases(root: Path, index: DatasetIndex, patient_groups: Sequence[Sequence[str]]) -> list[Case]:
    """Return the cases of `index`, and the time series with ACDC's file names, which only prediction indexes."""
    if not any(map(is_cine_series, list_files(root))):
        return index.cases
    scans, indexed = find_scans(root, index.channel_names)[0], {case.image for case in index.cases}
    series = [case for case in scans if case.image not in indexed and is_cine_series(case.image)]
    return assign_patients([*index.cases, *series], patient_groups)


def _check_mask_format(output_format: str, cases: Sequence[Case]) -> None:
    """Raise `InputError` before training if `output_format` cannot hold the masks of the unlabelled `cases`."""
    check_output_format(output_format, [case.image for case in cases if not case.label])
    if output_format != "nifti" and (series := next(filter(is_unlabeled_series, cases), None)):
        raise InputError(f"output_format: {output_format} cannot hold the time series {series.image}. Use nifti.")


def _check_initial_weights(directory: RoundDirectory, weights: object) -> None:
    """Later rounds continue from the last model, so `weights` can only repeat those of the first round."""
    runs = [run for run in [*reversed(directory.list_earlier_runs()), directory.run] if find_weights(run)]
    if weights and runs and (record := read_run_record(runs[0])):
        recorded = (record.model_extra or {}).get("weights")
        if not recorded or Path(recorded).resolve() != Path(str(weights)).expanduser().resolve():
            raise InputError(
                f"weights: the first round in {directory.path} started from {recorded or 'random weights'}, and later "
                "rounds continue from it. Remove the setting, or choose a new output_dir."
            )


def _check_dataset(
    root: Path, index: DatasetIndex, directory: RoundDirectory, patients: str | PathLike[str] | None
) -> None:
    report = check(root, directory.path, patients)
    if report.faults:
        raise InputError.from_messages(f"dataset_dir: the data has errors, which {report.page} shows", report.faults)
    print(f"Checked {len(index.cases)} scans. {report.page} shows their labels.")
    logged_by_training = exclude_time_series(index).warnings
    if warnings := [warning for warning in report.warnings if warning not in logged_by_training]:
        print(InputError.from_messages("Warnings", warnings))


@contextmanager
def _ensure_bundle(
    directory: RoundDirectory,
    index: DatasetIndex,
    method: str | None,
    options: PlanningOptions,
    settings: Mapping[str, object],
) -> Iterator[None]:
    """Plan the bundle unless it exists. If training then rejects its input, remove it, so that it is planned again."""
    if directory.bundle.is_dir() and any(directory.bundle.iterdir()):
        _check_existing_bundle(directory.bundle, method, options.class_names)
        yield
        return
    planned = plan_dataset(index, options, {name: settings[name] for name in SPLIT_SETTINGS if name in settings})
    planned.write_bundle(directory.bundle, method or DEFAULT_METHOD)
    print(f"Planned {directory.bundle}. Its configs/train.yaml explains each choice.")
    try:
        yield
    except InputError:
        if not find_weights(directory.run):
            shutil.rmtree(directory.bundle)
        raise


def _check_existing_bundle(bundle: Path, method: str | None, class_names: Sequence[str]) -> None:
    """Raise `InputError` if `bundle` was planned for another `method` or other `class_names` than those given."""
    try:
        config = yaml.safe_load((bundle / TRAIN_CONFIG).read_bytes())
        trainer, recipe = config["train"]["trainer"]["_target_"], config["recipes"][config["default_recipe"]]
    except (OSError, yaml.YAMLError, KeyError, TypeError) as error:
        raise InputError(
            f"{bundle} is not a planned bundle ({error!r}). Move it, or choose a new output_dir."
        ) from error
    if method and (expected := get_method(method).trainer) != trainer:
        raise InputError(f"method: {bundle} was planned for {trainer}, not {expected}. Choose a new output_dir.")
    planned_names = PlanningOptions.validate_values({"classes": recipe.get("class_names") or ()}).classes
    if class_names and {*map(str.casefold, class_names)} != {*map(str.casefold, planned_names)}:
        raise InputError(
            f"classes: {bundle} was planned with the names {list(planned_names)} (got {list(class_names)}). "
            "Omit classes, or choose a new output_dir."
        )


def _train_round(directory: RoundDirectory, root: Path, index: DatasetIndex, settings: Mapping[str, object]) -> None:
    """Train or resume the current round. Raise `RunMismatchError` if its data or settings have changed."""
    values = {name: value for name, value in settings.items() if name not in PREDICTION_ONLY_SETTINGS}
    if weights := directory.find_initial_weights():
        values |= {"weights": weights, "replace_layers": False}
    if directory.predictions.is_dir():
        values["corrections_dir"] = directory.predictions
    if test_cases := _find_earlier_test_cases(directory, index, settings):
        values |= {"test_cases": test_cases, "fold": None}
    try:
        train(directory.bundle, dataset_dir=root, output_dir=directory.run, **values)
    except InitialWeightsLeakageError as error:
        if not weights:
            raise
        raise InputError(f"{error}\n{_describe_holdout_fixes(directory, settings)}") from None


def _describe_holdout_fixes(directory: RoundDirectory, settings: Mapping[str, object]) -> str:
    """Return the advice for `settings` that hold out a label which an earlier round has used."""
    flags = " and ".join(f"--{name}" for name in HOLDOUT_SETTINGS if settings.get(name) is not None)
    fix = f"remove {flags}" if flags else "restore the dataset's earlier validation and test cases"
    return (
        "Each round continues from the last model, so it cannot hold out a label that an earlier round has used.\n"
        f"To continue in {directory.path}, {fix}. --test_cases and --validation_cases can name patients whom you "
        "have labelled since the last round.\n"
        "To use this split, choose a new --output_dir, which starts again from the first round. Copy any corrected "
        f"masks from {directory.predictions} to the dataset's labels first."
    )


def _find_earlier_test_cases(
    directory: RoundDirectory, index: DatasetIndex, settings: Mapping[str, object]
) -> tuple[str, ...]:
    """Return the last round's test cases, so that rounds can be compared, unless the user or `index` selects others.

    New labels would change the members of a fold, so repeating an earlier round's `fold` selects no others.
    """
    records, fold = directory.read_earlier_records(), settings.get("fold")
    if not records or index.benchmark_dataset or index.declared.get("test") or "test_cases" in settings:
        return ()
    if fold is not None and (fold == "all" or fold not in [record.fold for record in records]):
        return ()
    labeled_names = {case.name for case in index.cases if case.label}
    return tuple(name for name in records[0].cases.get("test", []) if name in labeled_names)


def _predict_unlabeled(
    directory: RoundDirectory, root: Path, all_cases: Sequence[Case], settings: Mapping[str, object]
) -> None:
    corrections, _ = find_corrections(directory.predictions, all_cases)
    cases = tuple(case for case in all_cases if not case.label and case.name not in corrections)
    values: dict[str, Any] = {name: settings[name] for name in settings.keys() & PredictionSettings.model_fields.keys()}
    values.pop("weights", None)
    weights = directory.run / MODEL_FILENAME
    options = {name: value for name, value in values.items() if name not in EXECUTION_SETTINGS}
    directory.invalidate_predictions(
        compute_value_digest([compute_file_digest(weights), str(root)]), compute_value_digest(options)
    )
    if missing := directory.list_unpredicted_cases(cases):
        values["prediction#cases"] = missing  # MONAI does not evaluate the contents of a tuple.
        predict(directory.bundle, dataset_dir=root, output_dir=directory.predictions, weights=weights, **values)
    if not cases:
        print(f"Every scan has a label, so there is nothing to predict. The model is in {directory.bundle}.")
        return
    corrected = f", besides the {len(corrections)} that you corrected" if corrections else ""
    print(
        f"Round {directory.get_round_number()} has {len(cases)} masks in {directory.predictions}{corrected}.",
        "To improve the model, correct some of the masks in place or add labels, and run the same command again.",
        sep="\n",
    )
