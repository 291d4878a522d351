"""Everything that needs a GPU, in order of worth: tests, timings, then trainings. The same command resumes."""

import json
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import fire
import psutil
import torch

from benchmarks.harness import BUNDLES, describe_machine

CHECKPOINT_TIMEOUT_SECONDS = 15
PYTEST = ["pytest", "--quiet", "--disable-warnings", "--tb=short", "--continue-on-collection-errors", "-m"]
TIMED_BUNDLES = ("admt_acdc", "admt_la", "mcf_la")
DATASET_DIRECTORIES = {"acdc": "ACDC", "la": "LA"}


class Stage(NamedTuple):
    """The `arguments` of `python -m`, and the `directory` in which it runs."""

    arguments: Sequence[object]
    directory: Path = BUNDLES.parent


def run_stage(stage: Stage, log: Path, seconds: float) -> str:
    """Run `stage` with its output appended to `log`. After `seconds` it is terminated, which saves a checkpoint."""
    with log.open("a", encoding="utf-8") as output:
        command = [sys.executable, "-u", "-m", *map(str, stage.arguments)]
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, cwd=stage.directory)
    try:
        return "failed" if process.wait(seconds) else "passed"
    except psutil.TimeoutExpired:
        for child in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                child.terminate()
        for survivor in psutil.wait_procs([process], CHECKPOINT_TIMEOUT_SECONDS)[1]:
            survivor.kill()
        return "timed out"


def run_stages(stages: Mapping[str, Stage], output_directory: Path, seconds: float) -> dict[str, str]:
    """Run the `stages` that have not passed, for at most `seconds` in all, and return the status of each."""
    deadline, statuses = time.monotonic() + seconds, {}
    for name, stage in stages.items():
        path, start = output_directory / f"{name}.json", time.monotonic()
        record = json.loads(path.read_bytes()) if path.exists() else {"status": "not started"}
        if record["status"] != "passed" and start < deadline:
            status = run_stage(stage, path.with_suffix(".log"), deadline - start)
            record = {"status": status, "seconds": round(time.monotonic() - start)}
            path.write_text(json.dumps(record))
        statuses[name] = record["status"]
        print(name, record, flush=True)
    return statuses


def create_stages(
    output_directory: Path, data: Path | None, release: Path | None, cuda_graphs: bool
) -> dict[str, Stage]:
    """Return the stages by name. Trainings need `data`, and the comparison with an earlier version needs `release`."""

    def time_rows(*rows: str) -> list[object]:
        return ["benchmarks.speed", *rows, "--device", "cuda", "--work", output_directory / "inputs"]

    paper_rows, fast_rows = ([f"step/{recipe}/{name}" for name in TIMED_BUNDLES] for recipe in ("paper", "fast"))
    stages = {
        "tests": Stage([*PYTEST, "gpu and not slow"]),
        **({"tests-distributed": Stage([*PYTEST, "gpu and slow"])} if torch.cuda.device_count() > 1 else {}),
        "steps-paper": Stage(time_rows(*paper_rows)),
        "steps-fast": Stage(time_rows(*fast_rows)),
        "steps-graphs": Stage(time_rows(*paper_rows, *fast_rows, "--cuda_graphs=True")),
        **({"steps-release": Stage(time_rows(*fast_rows), release)} if release else {}),
        "prediction": Stage(time_rows("predict/fast", "predict/paper")),
        "metrics": Stage(time_rows("metrics/close", "metrics/unequal")),
    }
    if data is None:
        return stages

    def add_training(name: str, bundle: Path, dataset: Path, *settings: object) -> None:
        config = ["monai.bundle", "run", "--config_file", bundle / "configs" / "train.yaml", "--dataset_dir", dataset]
        stages[name] = Stage(
            [*config, "--output_dir", output_directory / name, "--cuda_graphs", cuda_graphs, *settings]
        )

    for task, label_count in (("acdc", 7), ("la", 8)):
        dataset, planned = data / DATASET_DIRECTORIES[task], output_directory / f"bundle-{task}"
        add_training(f"minute-{task}", BUNDLES / f"admt_{task}", dataset, "--recipe", "fast", "--max_minutes", 1)
        plan = ["semiseg", "new", planned, "--dataset_dir", dataset, "--num_labeled", label_count, "--max_minutes", 1]
        stages[f"plan-{task}"] = Stage(plan)
        add_training(f"planned-{task}", planned, dataset)
    for name in ("mcf_la", "admt_acdc", "admt_la"):
        add_training(f"paper-{name}", BUNDLES / name, data / DATASET_DIRECTORIES[name.partition("_")[2]])
    return stages


def main(
    *prefixes: str,
    output_dir: str = "gpu-results",
    data: str = "",
    release: str = "",
    minutes: float = 60,
    cuda_graphs: bool = True,
) -> None:
    """Run the stages, and write each one's log and status as soon as it ends.

    Args:
        prefixes: The beginnings of the names of the stages to run, such as steps or paper. The default is all.
        output_dir: Receives the logs, the statuses and the runs.
        data: A directory with LA and ACDC. Without it, the trainings are skipped.
        release: A checkout of an earlier version, whose `fast` steps are timed too.
        minutes: The time after which the current stage is stopped.
        cuda_graphs: Whether the trainings use CUDA graphs. Steps are timed both with and without them.
    """
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device.")
    output_directory = Path(output_dir).absolute()
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "machine.txt").write_text(f"{torch.cuda.device_count()} x {describe_machine('cuda')}\n")
    data_path, release_path = (Path(path).absolute() if path else None for path in (data, release))
    stages = create_stages(output_directory, data_path, release_path, cuda_graphs)
    selected = {name: stage for name, stage in stages.items() if name.startswith(prefixes or "")}
    sys.exit(set(run_stages(selected, output_directory, 60 * minutes).values()) != {"passed"})


if __name__ == "__main__":
    fire.Fire(main)
