"""A run's identity, its directory, and the installation of its weights."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import astuple
from pathlib import Path
from typing import Any

from pydantic import Field

from common.base.errors import InputError
from common.base.hashing import compute_file_digest, compute_value_digest
from common.base.output_directory import OutputDirectory, write_atomically
from common.base.validation import PositiveInt, UserPath
from common.data.cache import PreprocessedCase
from common.metrics.aggregation import Summary
from common.runtime import distributed
from common.runtime.serialization import Weights, WeightsOptions
from common.schemas.bundle_paths import INSTALLED_WEIGHTS
from common.schemas.results import (
    CASES_FILENAME,
    EXECUTION_SETTINGS,
    MODEL_FILENAME,
    RUNS_DIRECTORY,
    SETTINGS_FILENAME,
    SUMMARY_FILENAME,
    read_run_record,
    read_summary,
)
from common.training.handlers.checkpoint import CHECKPOINT_FILENAME, PREVIOUS_CHECKPOINT_FILENAME

# The files that a run can continue from, newest first.
PROGRESS_FILENAMES = (MODEL_FILENAME, CHECKPOINT_FILENAME, PREVIOUS_CHECKPOINT_FILENAME)


class RunMismatchError(InputError):
    """The output directory holds the results of a run with another identity."""


class RunOptions(WeightsOptions):
    """The paths of a job, and the derived values that enter a run's identity.

    Args:
        bundle_root: The bundle directory, which holds `models/` and the default output directories.
        dataset_dir: The data.
        output_dir: The directory for everything that the job writes, except the cache.
        ranks: The number of training processes.
        components: The config without its settings. It is derived, not set.
        custom_preprocessing: The digest of preprocessing that goes beyond the plan. It is derived, not set.
    """

    bundle_root: UserPath
    dataset_dir: UserPath | None = None
    output_dir: UserPath | None = None
    ranks: PositiveInt = 1
    components: dict[str, object] = Field(default={}, repr=False)
    custom_preprocessing: str | None = Field(default=None, exclude=True)


def compute_run_id(settings: RunOptions, subsets: Mapping[str, Sequence[PreprocessedCase]]) -> str:
    """Return a digest of `settings`, the contents of the cases in `subsets` and the starting weights."""
    # Without the defaults, so that a setting added in a later release does not change the identity of old runs.
    values = settings.model_dump(exclude={*EXECUTION_SETTINGS, "weights"}, exclude_defaults=True)
    contents = {
        name: [[case.content_digest, case.spacing_mm, astuple(case.grid)] for case in cases]
        for name, cases in subsets.items()
    }

    def compute_id(start: str | None) -> str:
        return compute_value_digest([values, contents, start])[:12]

    model, installed = settings.model, settings.bundle_root / INSTALLED_WEIGHTS
    if model and model.provenance.started_from and settings.output_dir is None and installed.exists():
        # A run that starts from the installed weights ends by replacing them. It is still that run.
        earlier_id = compute_id(model.provenance.started_from)
        result = settings.bundle_root / RUNS_DIRECTORY / earlier_id / MODEL_FILENAME
        if (
            installed.samefile(settings.weights_paths[0])
            and result.exists()
            and Weights.load(result).compute_digest() == model.compute_digest()
        ):
            return earlier_id
    return compute_id(model.compute_digest() if model else None)


class RunDirectory(OutputDirectory):
    """The output directory of one training run. Only the main process accesses it."""

    @contextmanager
    def acquire(self, run_id: str) -> Iterator[dict[str, Any]]:
        """Lock the directory for the run `run_id`, and yield its earlier record, if any."""
        if len(set(distributed.all_gather_objects(run_id))) > 1:
            raise InputError(
                "The ranks were given different settings, cases or weights. Use the same on every machine."
            )
        with self.lock() if distributed.is_main_process() else nullcontext():
            yield self._read_earlier_record(run_id)

    @distributed.run_on_main_process
    def has_file(self, name: str) -> bool:
        return (self.path / name).exists()

    @distributed.run_on_main_process
    def write_record(self, record: Mapping[str, object]) -> None:
        self.write_text(SETTINGS_FILENAME, json.dumps(record, indent=2, default=str) + "\n")

    def read_record(self) -> dict[str, Any]:
        """Return the content of settings.json, or an empty dictionary if there is none."""
        return record.model_dump(exclude_unset=True) if (record := read_run_record(self.path)) else {}

    @distributed.run_on_main_process
    def finish(self, model: Weights) -> None:
        """Save `model`, which completes the run, and delete the previous checkpoint."""
        with self.write_atomically(MODEL_FILENAME) as path:
            model.save(path)
        (self.path / PREVIOUS_CHECKPOINT_FILENAME).unlink(missing_ok=True)

    @distributed.run_on_main_process
    def read_summary(self) -> Summary:
        self.check_unmodified(SUMMARY_FILENAME)
        return summary.model_dump() if (summary := read_summary(self.path)) else {}

    @distributed.run_on_main_process
    def _read_earlier_record(self, run_id: str) -> dict[str, Any]:
        if self._is_intact(CHECKPOINT_FILENAME) and not self._is_intact(SETTINGS_FILENAME):
            raise InputError(
                f"{self.path / SETTINGS_FILENAME} is missing, or has changed since it was written. Restore it to "
                f"resume, or start a new run with --weights {self.path / CHECKPOINT_FILENAME} and a new output_dir."
            )
        self.check_unmodified(SETTINGS_FILENAME)
        present, record = {path.name for path in self.path.iterdir()}, self.read_record()
        if record.get("identity") != run_id:
            # A run that failed before its first checkpoint has no results to protect.
            if present.isdisjoint({*PROGRESS_FILENAMES, CASES_FILENAME, SUMMARY_FILENAME}):
                return {}
            raise RunMismatchError(
                f"output_dir: {self.path} belongs to another run, with other settings, cases, starting weights or "
                "number of ranks. Choose a new output_dir."
            )
        names = [name for name in PROGRESS_FILENAMES if name in present]
        if names and not self._is_intact(names[0]):
            raise InputError(
                f"{self.path / names[0]} is damaged, or has changed since it was written. Restore it, or remove it: "
                f"the same command then {f'continues from {names[1]}' if names[1:] else 'starts again'}."
            )
        return record

    def _is_intact(self, name: str) -> bool:
        return (self.path / name).exists() and self.owns_file(self.path / name)


@distributed.run_on_main_process
def install_weights(source: Path, models: Path) -> Path | None:
    """Copy `source` to `models`/model.pt, and return the path of the backup of the file that it replaces."""
    target, backup = models / MODEL_FILENAME, None
    if target.exists():
        digest = compute_file_digest(target)
        if digest == compute_file_digest(source):
            return None
        backup = models / f"model-{digest[:12]}.pt"
        if not backup.exists():
            with write_atomically(backup) as temporary_path:
                shutil.copy2(target, temporary_path)
        elif compute_file_digest(backup) != digest:
            raise InputError(f"{target} cannot be backed up as {backup}, which has other content. Move that file.")
    with write_atomically(target) as temporary_path:
        shutil.copyfile(source, temporary_path)
    return backup
