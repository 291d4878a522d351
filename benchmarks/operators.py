"""The number of PyTorch operator calls in a `fast` step, its batch included. Each is a kernel launch or a view."""

import contextlib
import io
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import fire
from ignite.engine import Events
from torch.utils._python_dispatch import TorchDispatchMode

import semiseg

WARM_UP_STEPS = 4


class OperatorCounter(TorchDispatchMode):
    """A training handler that records the operator calls of each iteration, while it is entered as a context."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[list[Any]] = [[]]

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls[-1].append(operator)
        return operator(*args, **kwargs or {})

    def attach(self, trainer: Any) -> None:
        trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: self.calls.append([]))


def count_operator_calls(bundle: str | Path, step_count: int = 24, **settings: Any) -> list[int]:
    """Return the calls of each of `step_count` steps with unlabelled samples, of `bundle` with these `settings`."""
    last = WARM_UP_STEPS + step_count
    settings = {"recipe": "fast", "warmup_share": 0, "max_iterations": 10_000, "pause_at": last + 1} | settings
    with tempfile.TemporaryDirectory() as output, OperatorCounter() as counter:
        semiseg.train(bundle, output_dir=output, **settings, **{"train#handlers": [counter]})
    return list(map(len, counter.calls[WARM_UP_STEPS:last]))


def main(bundle: str, dataset_dir: str, **settings: Any) -> None:
    """Print the mean number of calls in a step of `bundle` on `dataset_dir`."""
    with contextlib.redirect_stdout(io.StringIO()):
        counts = count_operator_calls(bundle, dataset_dir=dataset_dir, device="cpu", **settings)
    print(f"{fmean(counts):.0f} operator calls a step ({min(counts)} to {max(counts)})")


if __name__ == "__main__":
    fire.Fire(main)
