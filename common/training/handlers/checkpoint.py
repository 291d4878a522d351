"""Saving and restoring a run. MONAI's `CheckpointSaver` saves by iteration count, and is not atomic."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ignite.engine import Events
from torch import Tensor, nn
from torch.optim import Optimizer

from common.base.output_directory import OutputDirectory
from common.runtime import distributed
from common.runtime.serialization import Weights, load_torch_file
from common.runtime.signals import STDERR, discard_closed_output, get_stop_signals
from common.training.handlers.validation import ValidationHandler, is_validation_due
from common.training.trainer import SemiSupervisedTrainer, TrainerEvents, create_divergence_error

CHECKPOINT_FILENAME = "checkpoint.pt"
PREVIOUS_CHECKPOINT_FILENAME = "checkpoint-previous.pt"
REPLICATED_TYPES = (nn.Module, Optimizer, ValidationHandler)

logger = logging.getLogger("semiseg")


class CheckpointHandler:
    """Saves at intervals of time, at the end, and after the step in which SIGINT, SIGTERM or SIGHUP arrived.

    A checkpoint is a weights file with more keys, so it can be evaluated like any other.

    Args:
        trainer: The trainer whose network and `checkpointed` entries are stored.
        directory: The run directory.
        create_weights: Maps a state dict and an iteration to `Weights`.
    """

    def __init__(
        self,
        trainer: SemiSupervisedTrainer[Any],
        directory: OutputDirectory,
        create_weights: Callable[[dict[str, Tensor], int], Weights],
    ) -> None:
        self.trainer, self.directory, self.create_weights = trainer, directory, create_weights
        self._saved_at, self._saved_iteration = time.monotonic(), 0
        self._signal: int | None = None
        trainer.add_event_handler(TrainerEvents.OPENED, self._catch_signals)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self.save_if_due)

    def restore(self) -> None:
        """Continue from the directory's checkpoint, if it has one."""
        if stored := self._read():
            training = {"time_budget": {}} | stored["training"] | [{}, *stored["other_ranks"]][distributed.get_rank()]
            self.trainer.network.load_state_dict(stored["model"])
            for name, component in self.trainer.checkpointed.items():
                component.load_state_dict(training[name])
            self.trainer.state.iteration = stored["provenance"]["iteration"]
            logger.info("Resuming from iteration %d", self.trainer.state.iteration)

    def save(self) -> None:
        """Write a checkpoint, or raise `InputError` if training has diverged."""
        trainer = self.trainer
        trainer.read_losses()
        state = trainer.network.state_dict()
        if not all(tensor.isfinite().all() for tensor in state.values()):
            raise create_divergence_error(f"The weights were no longer finite at iteration {trainer.state.iteration}")
        training = {name: component.state_dict() for name, component in trainer.checkpointed.items()}
        rank_keys = [name for name, item in trainer.checkpointed.items() if not isinstance(item, REPLICATED_TYPES)]
        other_ranks = distributed.gather_objects({name: training[name] for name in rank_keys})[1:]
        self._write(state, training=training, other_ranks=other_ranks)
        self._saved_at, self._saved_iteration = time.monotonic(), trainer.state.iteration

    def save_if_due(self) -> None:
        """Save if the interval has elapsed on any rank, and save and exit if any rank received a signal."""
        has_elapsed = time.monotonic() - self._saved_at >= self.trainer.settings.checkpoint_seconds
        stop_signal, is_due = distributed.all_reduce_max(self._signal or 0, has_elapsed)
        if stop_signal:
            discard_closed_output()  # A `tee` may have exited since the signal.
            self.save()
            with suppress(BrokenPipeError):
                self.trainer.resources.close()
            logger.warning("Stopped at iteration %d. The same command continues.", self.trainer.state.iteration)
            distributed.barrier()  # torchrun terminates all ranks as soon as one exits.
            raise SystemExit(128 + stop_signal)
        is_unsaved = self._saved_iteration < self.trainer.state.iteration
        is_last_step = self.trainer.state.iteration == self.trainer.state.epoch_length
        if is_due or (is_unsaved and (is_last_step or self._is_distributed_validation_next())):
            self.save()

    def _is_distributed_validation_next(self) -> bool:
        """Several ranks cannot stop during a validation, which can outlast torchrun's or Slurm's shutdown timeout."""
        trainer = self.trainer
        return (
            distributed.get_world_size() > 1
            and any(isinstance(component, ValidationHandler) for component in trainer.checkpointed.values())
            and is_validation_due(trainer.state.iteration, trainer.max_iterations, trainer.settings.validation_interval)
        )

    @distributed.run_on_main_process
    def _read(self) -> Any:
        for name in (CHECKPOINT_FILENAME, PREVIOUS_CHECKPOINT_FILENAME):
            if (path := self.directory.path / name).exists():
                return load_torch_file(path)
        return None

    @distributed.run_on_main_process
    def _write(self, state: dict[str, Tensor], **extra: object) -> None:
        with self.directory.write_atomically(CHECKPOINT_FILENAME, keep_as=PREVIOUS_CHECKPOINT_FILENAME) as path:
            self.create_weights(state, self.trainer.state.iteration).save(path, **extra)

    def _catch_signals(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for signal_number in get_stop_signals():
                self.trainer.resources.callback(
                    signal.signal, signal_number, signal.signal(signal_number, self._on_signal)
                )

    def _on_signal(self, signal_number: int, frame: object) -> None:
        if self._signal == signal_number == signal.SIGINT:  # A second Ctrl-C does not wait.
            raise KeyboardInterrupt
        self._signal = signal_number
        discard_closed_output()
        if distributed.is_main_process():
            with suppress(OSError):  # Ctrl-C also ends a `tee` that reads stderr.
                os.write(STDERR, b"\nStopping after this step.\n")  # A buffered stream may be in mid-write.
