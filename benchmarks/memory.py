"""How memory follows the number of cases, and the length of a run."""

import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any

import fire
import nibabel
import numpy as np
import psutil
from ignite.engine import Events

import semiseg
from benchmarks.harness import describe_machine, get_peak_gigabytes, run_in_new_process


def write_cases(root: Path, count: int, length: int) -> None:
    """Noise with a bright cube. One case in five has a label."""
    label = np.pad(np.ones((length // 2,) * 3, np.uint8), length // 4)
    for index in range(count):
        image = np.random.default_rng(index).integers(0, 200, label.shape, np.int16) + 100 * label
        for directory, array in {"images": image, **({"labels": label} if index % 5 == 0 else {})}.items():
            (root / directory).mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), root / directory / f"case{index}.nii")


class MemoryRecorder:
    """A training handler that notes the memory after each step."""

    def attach(self, trainer: Any) -> None:
        self.private_bytes = list[int]()
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self.record_memory)

    def record_memory(self) -> None:
        memory = psutil.Process().memory_info()
        self.private_bytes.append(memory.rss - getattr(memory, "shared", 0))


def measure_training(bundle: Path, data: Path, steps: int, budget_gb: float) -> list[float]:
    recorder, run = MemoryRecorder(), data.with_name(f"{data.name}-{budget_gb}")
    settings = {
        "patch_size": [16] * 3,
        "spacing": [1] * 3,
        "levels": 2,
        "width": 2,
        "foreground_share": 0,
        "fold": "all",
    }
    settings |= {"max_iterations": steps, "scan_memory_gb": budget_gb, "device": "cpu", "train#handlers": [recorder]}
    with contextlib.redirect_stdout(io.StringIO()):
        semiseg.train(
            bundle, dataset_dir=data, output_dir=run, cache_dir=data.with_name(f"{data.name}-cache"), **settings
        )
    return [get_peak_gigabytes("cpu"), (recorder.private_bytes[-1] - recorder.private_bytes[steps // 5]) / 1e6]


def main(cases: int = 40, length: int = 80, steps: int = 1000, budget_gb: float = 0.1) -> None:
    """The network is tiny, so that the scans are what counts."""
    print(describe_machine("cpu"))
    with tempfile.TemporaryDirectory() as scratch:
        bundle, few, many = (Path(scratch, name) for name in ("bundle", str(cases), str(10 * cases)))
        for data in (few, many):
            write_cases(data, int(data.name), length)
        with contextlib.redirect_stdout(io.StringIO()):
            semiseg.new(bundle, few)
        for data, budget in ((few, budget_gb), (many, budget_gb), (many, 1000)):
            peak, growth = run_in_new_process(measure_training, bundle, data, steps, budget)
            print(
                f"{data.name} cases, scan_memory_gb {budget}: memory peaks at "
                f"{peak:.2f} GB, and apart from scans it grows by {growth:.0f} MB in the last four fifths"
            )


if __name__ == "__main__":
    fire.Fire(main)
