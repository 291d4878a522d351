"""`semiseg benchmark`: trains every method at every label count and seed, and tabulates the scores."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from filelock import FileLock

from common.base.errors import InputError
from common.base.output_directory import PARTIAL_PREFIX, OutputDirectory
from common.datasets.index import DatasetIndex
from common.datasets.splitting import SplitOptions
from common.schemas.results import RUNS_DIRECTORY, SUMMARY_FILENAME
from semiseg.api import train
from semiseg.commands.benchmark.plot import save_plot
from semiseg.commands.benchmark.results import read_results
from semiseg.commands.benchmark.tables import FORMATTERS, format_markdown
from semiseg.commands.benchmark.tasks import Grid, Task
from semiseg.commands.check import index_with_patient_table
from semiseg.commands.planning import DEFAULT_METHOD, PlanningOptions, choose_split, plan_dataset
from semiseg.methods.registry import get_method

RESERVED_SETTINGS = {"seed", "use_unlabeled", "bundle_root"}
PLOT_FILENAME = "benchmark.png"


def benchmark(
    dataset_dir: str | PathLike[str],
    *,
    output_dir: str | PathLike[str],
    num_labeled: int | str | Sequence[int],
    methods: str | Sequence[str] = DEFAULT_METHOD,
    seeds: int | str | Sequence[int] = 0,
    patients: str | PathLike[str] | None = None,
    task: int | None = None,
    dry_run: bool = False,
    **settings: object,
) -> str:
    """Compare methods with labels-only and all-labels baselines, over label counts and seeds.

    The same command resumes. Once every run has finished, the table is written as benchmark.md, .csv and .tex, with
    the plot benchmark.png.

    Args:
        dataset_dir: A dataset with labelled test cases.
        output_dir: The directory for the bundles, the runs and the tables.
        num_labeled: The numbers of labelled patients, such as 3,7.
        methods: The names of the methods, separated by commas.
        seeds: The seeds, such as 0,1,2. The default is 0.
        patients: A table with the columns case and patient.
        task: The index of the only run to train, for a job array.
        dry_run: List the runs with their indices, and train none.
        **settings: Any training setting. max_minutes (20 by default) gives each run the same time, and
            max_iterations the same number of steps.

    Returns:
        The table as Markdown or, until it is complete, the list of the runs.
    """
    grid = Grid.validate_values({"methods": methods, "num_labeled": num_labeled, "seeds": seeds})
    for method in grid.methods:
        get_method(method)
    tasks = grid.list_tasks()
    if reserved := sorted(RESERVED_SETTINGS & settings.keys()):
        raise InputError(f"{reserved[0]}: benchmark sets this for each run. Remove it. To choose seeds, use seeds.")
    if task is not None and task not in range(len(tasks)):
        raise InputError(f"task: expected an index from 0 to {len(tasks) - 1}, got {task!r}.")
    root, directory = Path(dataset_dir).expanduser().absolute(), Path(output_dir).expanduser().absolute()
    index, patient_groups = index_with_patient_table(root, patients)
    if patient_groups:  # As tuples, because in a list MONAI would evaluate a case name that begins with $, @ or %.
        settings |= {"patients": tuple(map(tuple, patient_groups))}
    runner = _Runner(root, index, directory, grid, settings)
    runner.check_splits()
    if dry_run:
        return runner.describe_tasks()
    for task_index in range(len(tasks)) if task is None else [task]:
        print(f"\nTask {task_index} of 0 to {len(tasks) - 1}: {tasks[task_index].name}")
        runner.run_task(tasks[task_index])
    return runner.write_results() if all(map(runner.is_finished, tasks)) else runner.describe_tasks()


@dataclass(frozen=True)
class _Runner:
    """Runs the tasks of `grid` in `directory`. Several processes may do so at once, each with another task."""

    root: Path
    index: DatasetIndex
    directory: Path
    grid: Grid
    settings: Mapping[str, object]

    def check_splits(self) -> None:
        """Raise `InputError`, before any training, if a label count gives nothing to compare."""
        for count in self.grid.num_labeled:
            _, split = choose_split(self.index, self._get_split_values(count))
            if not split.test:
                raise InputError("dataset_dir: has no test cases to score. Add labels, or set test_cases or fold.")
            if not split.unlabeled:
                raise InputError(f"num_labeled: {count} leaves no unlabelled scan for the methods. Choose fewer.")

    def run_task(self, task: Task) -> None:
        values = {"num_labeled": task.num_labeled or "all", "seed": task.seed, "use_unlabeled": bool(task.method)}
        bundle, run = self._get_or_create_bundle(task), self.directory / RUNS_DIRECTORY / task.name
        train(bundle, dataset_dir=self.root, output_dir=run, **values, **self.settings)

    def is_finished(self, task: Task) -> bool:
        return (self.directory / RUNS_DIRECTORY / task.name / SUMMARY_FILENAME).exists()

    def describe_tasks(self) -> str:
        return "".join(
            f"{index:>4}  {'finished' if self.is_finished(task) else 'pending':<8}  {task.name}\n"
            for index, task in enumerate(self.grid.list_tasks())
        )

    def write_results(self) -> str:
        """Write the tables and the plot, and return the table as Markdown."""
        results = read_results(self.directory / RUNS_DIRECTORY, self.grid)
        with self._lock():
            output = OutputDirectory(self.directory)
            output.check_unmodified(*FORMATTERS, PLOT_FILENAME)
            for filename, format_results in FORMATTERS.items():
                output.write_text(filename, format_results(results))
            with output.write_atomically(PLOT_FILENAME) as path:
                save_plot(results, path)
        print(f"\nWrote {', '.join(FORMATTERS)} and {PLOT_FILENAME} to {self.directory}\n")
        return format_markdown(results)

    def _lock(self) -> FileLock:
        return FileLock(self.directory / ".benchmark-lock")

    def _get_split_values(self, count: int | None) -> dict[str, object]:
        names = SplitOptions.model_fields.keys() & self.settings.keys()
        return {name: self.settings[name] for name in names} | {"num_labeled": count}

    def _get_or_create_bundle(self, task: Task) -> Path:
        """Return the bundle of `task`. All methods use one plan, which reads only the labels that they train on."""
        parent = self.directory / "bundles" / str(task.num_labeled or "all")
        methods = {other.bundle_method for other in self.grid.list_tasks() if other.num_labeled == task.num_labeled}
        with self._lock():
            if missing := sorted(method for method in methods if not (parent / method).exists()):
                options = PlanningOptions.select_from(self.settings)
                planned = plan_dataset(self.index, options, self._get_split_values(task.num_labeled))
                for method in missing:
                    partial = parent / f"{PARTIAL_PREFIX}{method}"
                    shutil.rmtree(partial, ignore_errors=True)  # A killed process may have left it.
                    planned.write_bundle(partial, method)
                    partial.rename(parent / method)
        return parent / task.bundle_method
