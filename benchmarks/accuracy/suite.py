"""The accuracy suite: eight tasks with few labels, each trained as `semiseg new` plans it and as its baselines."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.accuracy.runs import RESULTS, write_record
from benchmarks.accuracy.tasks import TASK_TITLES, prepare_dataset
from benchmarks.harness import BUNDLES
from common.networks.pretrained import RECOMMENDED_ENCODER_WEIGHTS
from common.runtime.device import has_bfloat16

LABEL_COUNTS = {"acdc": 1, "la": 2, "hippocampus": 2, "prostate": 4, "lesion": 20, "hc18": 4, "chaos": 2, "cvc": 24}
TASKS_IN_3D = {"la", "hippocampus", "lesion"}
TEST_CHOICE, TUNING_CHOICE = 0, 1
SUITE_RESULTS = RESULTS / "suite"


@dataclass(frozen=True)
class Row:
    """One way of training every task.

    Args:
        title: The name in the table.
        time_fraction: The fraction of the time budget that it gets.
        use_unlabeled: False for the labelled-only baseline.
        has_all_labels: Whether every training case has its label.
        is_previous: Whether it runs the checkout that the suite compares with.
        is_pretrained: Whether it starts from a pretrained encoder, which only the tasks with a 2D plan can.
    """

    title: str
    time_fraction: float = 1
    use_unlabeled: bool = True
    has_all_labels: bool = False
    is_previous: bool = False
    is_pretrained: bool = False


ROWS = {
    "default-quarter": Row("Default, a quarter of the time", 0.25),
    "labels-quarter": Row("Labelled-only, a quarter of the time", 0.25, use_unlabeled=False),
    "pretrained-quarter": Row("Pretrained encoder, a quarter of the time", 0.25, is_pretrained=True),
    "default": Row("Default"),
    "labels": Row("Labelled-only", use_unlabeled=False),
    "previous": Row("Previous default", is_previous=True),
    "all": Row("All labels", use_unlabeled=False, has_all_labels=True),
}


def get_record_path(records: Path, task: str, row_name: str, is_test: bool) -> Path:
    return records / f"{'test' if is_test else 'tuning'}-{task}-{row_name}.json"


def _run_row(dataset: Path, task: str, row: Row, minutes: float, checkout: Path, directory: Path) -> None:
    """Plan for `minutes` and train on one thread, with the code in `checkout`. The run is `directory`/run."""
    bundle, label_count = directory / "bundle", "all" if row.has_all_labels else LABEL_COUNTS[task]
    planning = ["semiseg", "new", bundle, "--dataset_dir", dataset, "--num_labeled", label_count]
    planning += ["--encoder_weights", RECOMMENDED_ENCODER_WEIGHTS] * row.is_pretrained
    training = ["monai.bundle", "run", "--config_file", bundle / "configs/train.yaml", "--dataset_dir", dataset]
    training += ["--output_dir", directory / "run", "--use_unlabeled", row.use_unlabeled]
    training += ["--max_minutes", minutes * (1 if has_bfloat16(torch.device("cpu")) else 2)]
    commands = [training] if bundle.exists() else [[*planning, "--max_minutes", minutes], training]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(checkout)}
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "log.txt").open("a", encoding="utf-8") as log:
        for command in commands:
            arguments = [sys.executable, "-m", *map(str, command)]
            subprocess.run(arguments, stdout=log, stderr=subprocess.STDOUT, cwd=checkout, env=environment, check=True)


def run_suite(
    data: str,
    work: str,
    previous: str = "",
    test: bool = False,
    minutes: float = 20,
    tasks: Sequence[str] = tuple(LABEL_COUNTS),
    rows: Sequence[str] = tuple(ROWS),
    jobs: int = 1,
    records: str = str(SUITE_RESULTS),
) -> None:
    """Train and record each run that has no record yet, then print the table. The same command resumes.

    Args:
        data: The directory that holds the datasets.
        work: A directory for the runs.
        previous: A checkout of the version to compare with. Without it, that row is skipped.
        test: Score the test cases, in place of those for tuning. Only for a recipe that is frozen.
        minutes: The time of a run on one core with bfloat16 instructions. It is doubled on a core without them.
        tasks: The names of the tasks to run, as a list.
        rows: The names of the rows to run, as a list.
        jobs: The number of concurrent runs, which needs as many idle cores.
        records: The directory of the records.
    """
    choice, work_directory, futures = TEST_CHOICE if test else TUNING_CHOICE, Path(work).absolute(), []

    def run_and_record(dataset: Path, task: str, row: Row, record: Path) -> None:
        checkout = Path(previous).absolute() if row.is_previous else BUNDLES.parent
        directory = work_directory / "suite" / record.stem
        _run_row(dataset, task, row, minutes * row.time_fraction, checkout, directory)
        write_record(
            directory / "run", record, {"task": task, "labels": LABEL_COUNTS[task], "choice": choice, "test": test}
        )

    with ThreadPoolExecutor(jobs) as pool:
        for task in tasks:  # The rows of one task run together, so that a change in the machine's speed affects all.
            for row_name in rows:
                row, record = ROWS[row_name], get_record_path(Path(records), task, row_name, test)
                is_skipped = (row.is_previous and not previous) or (row.is_pretrained and task in TASKS_IN_3D)
                if not (is_skipped or record.exists()):
                    label_count = 0 if row.has_all_labels else LABEL_COUNTS[task]
                    dataset = prepare_dataset(task, Path(data).expanduser(), work_directory, label_count, choice, test)
                    futures.append(pool.submit(run_and_record, dataset, task, row, record))
    print(format_suite_table(Path(records), test))
    for future in futures:
        future.result()


def format_suite_table(records: Path, is_test: bool) -> str:
    """Return a Markdown table of the Dice in `records`, with a line for each task and a column for each row of `ROWS`.

    A column has a mean only if every task has a record.
    """
    columns = {}
    for name, row in ROWS.items():
        paths = {task: get_record_path(records, task, name, is_test) for task in LABEL_COUNTS}
        dice = {
            f"{TASK_TITLES[task]}, {LABEL_COUNTS[task]}": 100 * json.loads(path.read_bytes())["summary"]["mean"]["dice"]
            for task, path in paths.items()
            if path.exists()
        }
        if dice:
            columns[row.title] = dice | ({"Mean": fmean(dice.values())} if len(dice) == len(paths) else {})
    titles = [*(f"{TASK_TITLES[task]}, {count}" for task, count in LABEL_COUNTS.items()), "Mean"]
    lines = [["Data, labels", *columns], ["---"] * (len(columns) + 1)]
    lines += [
        [title, *(f"{dice[title]:.1f}" if title in dice else "" for dice in columns.values())] for title in titles
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
