"""The output directory of `semiseg segment`: the current round, and the archive of earlier ones."""

import csv
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from common.base.errors import InputError
from common.base.escaping import escape_spreadsheet_cell
from common.base.output_directory import OutputDirectory, require_empty_directory
from common.datasets.case import SEGMENT_STATE_FILENAME, Case, list_files
from common.datasets.corrections import list_masks
from common.reports.review import REVIEW_FILENAME
from common.schemas.results import RunRecord, read_run_record
from common.training.run_directory import PROGRESS_FILENAMES
from semiseg.workflows.prediction_tables import QUALITY_FILENAME, TABLE_COLUMNS


def find_weights(run: Path) -> Path | None:
    """Return the newest weights in the run directory `run`, finished or not."""
    return next((run / name for name in PROGRESS_FILENAMES if (run / name).exists()), None)


class RoundDirectory(OutputDirectory):
    """Holds bundle/, run/ and predictions/. rounds/<number>/ has the run and the predictions of an earlier round.

    A corrected mask is never moved: it stays in predictions/, and each archived round has a copy of it.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.bundle, self.run, self.predictions = path / "bundle", path / "run", path / "predictions"
        self._state_path = path / SEGMENT_STATE_FILENAME

    @contextmanager
    def acquire(self, dataset_dir: Path) -> Iterator[None]:
        """Lock the directory, and mark it so that its files are never indexed as part of `dataset_dir`."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"output_dir: {self.path} is a file, expected a directory.")
        if not self._state_path.exists():
            is_in_dataset = self.path.resolve().is_relative_to(dataset_dir.resolve())
            for directory in [self.path] if is_in_dataset else [self.run, self.predictions, self.path / "rounds"]:
                require_empty_directory(directory)
        with self.lock():
            if not self._state_path.exists():
                self.write_text(SEGMENT_STATE_FILENAME, "")
            yield

    def list_earlier_runs(self) -> list[Path]:
        """Return the run directories of the earlier rounds, newest first."""
        return [run for archive in self._list_archives() if (run := archive / self.run.name).exists()]

    def _list_archives(self) -> list[Path]:
        archives = (path for path in self.path.glob("rounds/*") if path.name.isdecimal())
        return sorted(archives, key=lambda path: int(path.name), reverse=True)

    def get_round_number(self) -> int:
        return 1 + max((int(path.name) for path in self._list_archives()), default=0)

    def find_initial_weights(self) -> Path | None:
        """Return the weights that the current round starts from, or None in the first round."""
        return next(filter(None, map(find_weights, self.list_earlier_runs())), None)

    def read_earlier_records(self) -> list[RunRecord]:
        """Return the settings.json of each earlier round, newest first."""
        return list(filter(None, map(read_run_record, self.list_earlier_runs())))

    @contextmanager
    def start_round(self) -> Iterator[None]:
        """Archive the current round. If the next is rejected before its first checkpoint, restore it."""
        OutputDirectory(self.predictions).check_unmodified(*TABLE_COLUMNS, REVIEW_FILENAME)
        archive = self.path / "rounds" / str(self.get_round_number())
        archive.mkdir(parents=True)
        if self.predictions.exists():
            shutil.copytree(self.predictions, archive / self.predictions.name)
        archived_run = self.run.rename(archive / self.run.name)
        try:
            yield
        except InputError:
            if not find_weights(self.run):
                shutil.rmtree(self.run, ignore_errors=True)
                archived_run.rename(self.run)
                shutil.rmtree(archive)
            raise

    def invalidate_predictions(self, source_digest: str, settings_digest: str) -> None:
        """Record the digests of the next prediction. If they are new, `list_unpredicted_cases` returns every case.

        For another `source_digest`, of the weights and the dataset's path, semiseg's unmodified files are deleted, so
        that no table keeps a row of an outdated mask.
        """
        outputs, digests = OutputDirectory(self.predictions), [source_digest, settings_digest]
        if (earlier := self._state_path.read_text(encoding="utf-8").split()) == digests:
            return
        outputs.check_unmodified(QUALITY_FILENAME)
        (self.predictions / QUALITY_FILENAME).unlink(missing_ok=True)
        if source_digest not in earlier:
            for path in filter(outputs.owns_file, list_files(self.predictions)):
                path.unlink()
        self.write_text(SEGMENT_STATE_FILENAME, " ".join(digests))

    def list_unpredicted_cases(self, cases: Sequence[Case]) -> tuple[Case, ...]:
        """Return those of `cases` that lack a mask, or a row in the quality table that semiseg wrote."""
        table, masks = self.predictions / QUALITY_FILENAME, {name for name, _ in list_masks(self.predictions)}
        if not table.exists():
            return tuple(cases)
        if OutputDirectory(self.predictions).owns_file(table):
            listed = {row["case"] for row in csv.DictReader(table.read_text(encoding="utf-8").splitlines())}
            masks = {name for name in masks if escape_spreadsheet_cell(name) in listed}
        return tuple(case for case in cases if case.name not in masks)
