"""Validating the runs that `compare` is given, and grouping their folds and seeds."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common.base.errors import InputError
from common.schemas.results import SUMMARY_FILENAME, Run, RunSummary, read_run


@dataclass(frozen=True)
class ScoredRun(Run):
    """A run whose summary has at least one class."""

    summary: RunSummary


def read_scored_run(directory: Path) -> ScoredRun:
    """Read the run in `directory`, and raise `InputError` if it has no scores."""
    run = read_run(directory)
    if not run.summary:
        advice = (
            "The run is unfinished, or has no test cases. Repeat its training command, or train with a --fold."
            if run.record
            else "Name the output_dir of a finished run, not a directory of runs."
        )
        raise InputError(f"{directory} has no {SUMMARY_FILENAME}. {advice}")
    if not run.summary.classes:
        raise InputError(f"{directory} has no scores: no structure is in any of its references or predictions.")
    return ScoredRun(**vars(run))


def group_runs(runs: Sequence[ScoredRun]) -> list[list[ScoredRun]]:
    """Group the training `runs` that differ only in fold or seed, in order. Any other run is a group of one."""
    groups: list[list[ScoredRun]] = []
    for index, run in enumerate(runs):
        for earlier in runs[:index]:
            is_copy = run.record and earlier.record and run.record.identity == earlier.record.identity
            if is_copy or run.directory.samefile(earlier.directory):
                raise InputError(
                    f"{earlier.directory} and {run.directory} are the same run. "
                    "Name it once; a repeat needs another --seed."
                )
        for group in groups:
            if all(_is_repeat(run, member) for member in group):
                group.append(run)
                break
        else:
            groups.append([run])
    return groups


def _is_repeat(run: Run, other: Run) -> bool:
    if not run.record or not other.record:
        return False
    # Two runs with equal settings, fold and seed differ in their data or initial weights, so they are not repeats.
    has_same_fold_and_seed = run.record.fold == other.record.fold and run.record.seed == other.record.seed
    return run.settings == other.settings and not has_same_fold_and_seed
