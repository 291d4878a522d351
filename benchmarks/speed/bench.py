"""What a row is given to work with, and how it is timed."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from monai.bundle import ConfigParser, ConfigWorkflow

import semiseg
from benchmarks.harness import BUNDLES, get_peak_gigabytes, read_clock
from benchmarks.speed.inputs import LA, Input, write_dataset

# Enough for masks that are shaped like organs. The time of what follows the network depends on that.
ITERATIONS = 200


class Timing(NamedTuple):
    seconds: float
    gigabytes: float | None = None


@dataclass(frozen=True)
class Bench:
    """One input's directory, which rows share."""

    kind: Input
    root: Path
    device: str
    cuda_graphs: bool = False

    @property
    def data(self) -> Path:
        return self.root / "input" / "data"

    @property
    def masks(self) -> Path:
        return self.root / "input" / "masks"

    @property
    def scan(self) -> Path:
        return self.data / "images" / "case0.nii.gz"

    @property
    def bundle(self) -> Path:
        return self.root / "model" / "bundle"

    @property
    def common_settings(self) -> dict[str, Any]:
        return {"dataset_dir": self.data, "cache_dir": self.root / "cache", "device": self.device, "fold": "all"}

    def is_prepared(self, needs_model: bool) -> bool:
        return (self.bundle if needs_model else self.data).exists()

    def prepare(self, needs_model: bool) -> None:
        if not self.data.exists():
            with _create_atomically(self.root / "input") as directory:
                write_dataset(self.kind, directory)
        if needs_model and not self.bundle.exists():
            with _create_atomically(self.root / "model") as directory:
                self._train(directory / "bundle")

    def _train(self, bundle: Path) -> None:
        settings = self.common_settings | {"use_unlabeled": False, "max_iterations": ITERATIONS}
        if self.kind == LA:
            semiseg.copy_bundle("admt_la", bundle)
            settings |= {"max_iterations": 1, "num_labeled": 1, "labeled_batch_size": 1}
        else:
            semiseg.new(bundle, self.data)
        semiseg.train(bundle, **settings)

    def parse_training(self, shipped: str | None = None, **settings: Any) -> ConfigParser:
        """The parser of a train.yaml: a shipped bundle's, or that of the one which was planned for this input."""
        config = (BUNDLES / shipped if shipped else self.bundle) / "configs" / "train.yaml"
        return ConfigWorkflow(str(config), **(self.common_settings | settings)).parser

    def create_output_path(self) -> Path:
        """A path that nothing has used."""
        return Path(tempfile.mkdtemp(dir=self.root), "output")

    def time(self, action: Callable[[], object], warm_ups: int = 0, at_least_seconds: float = 2) -> Timing:
        """The median of as many calls as fill the time, and this process's peak memory."""
        for _ in range(warm_ups if self.device == "cpu" else max(warm_ups, 1)):
            action()
        durations: list[float] = []
        while sum(durations) < at_least_seconds:
            start = read_clock(self.device)
            action()
            durations.append(read_clock(self.device) - start)
        return Timing(median(durations), get_peak_gigabytes(self.device))


Measure = Callable[[Bench], Timing]


@dataclass(frozen=True)
class Row:
    key: str
    operation: str
    kind: Input
    subject: Measure
    peers: Mapping[str, Measure] = field(default_factory=dict)
    needs_model: bool = False
    title: str | None = None  # Overrides the input's.
    rounds: int = 1  # The implementations alternate this often, and each keeps its best time.


@contextlib.contextmanager
def _create_atomically(directory: Path) -> Iterator[Path]:
    partial = directory.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    yield partial
    partial.rename(directory)
