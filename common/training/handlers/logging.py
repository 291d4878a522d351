"""Progress and TensorBoard logging. MONAI's and Ignite's handlers read the loss from the device at every step."""

from contextlib import suppress
from typing import Any

from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from common.runtime import distributed
from common.training.trainer import SemiSupervisedTrainer, TrainerEvents

MAX_LOGGED_STEPS = 1000  # Roughly. Writing every step would take a tenth of the time on a GPU.


class ProgressBar:
    """A training handler that shows the loss and the remaining time."""

    def attach(self, trainer: SemiSupervisedTrainer[Any]) -> None:
        """Register with `trainer`, on the main process only."""
        if distributed.is_main_process():
            trainer.add_event_handler(TrainerEvents.OPENED, self._open)
            trainer.add_event_handler(TrainerEvents.LOSSES_READ, self._advance)

    def _open(self, trainer: SemiSupervisedTrainer[Any]) -> None:
        bar = tqdm(desc="Training", initial=trainer.state.iteration, total=trainer.max_iterations, unit="step")
        self._bar = trainer.resources.enter_context(bar)

    def _advance(self, trainer: SemiSupervisedTrainer[Any]) -> None:
        iteration = max(trainer.recent_losses)
        self._bar.total = trainer.max_iterations
        self._bar.set_postfix(loss=f"{trainer.recent_losses[iteration]['loss']:.3f}", refresh=False)
        with suppress(BrokenPipeError):  # A closed pipe must not prevent the checkpoint.
            self._bar.update(iteration - self._bar.n)


class TensorBoardLog:
    """A training handler that writes the losses of evenly spaced steps and the validation Dice to the run directory."""

    def attach(self, trainer: SemiSupervisedTrainer[Any]) -> None:
        """Register with `trainer`, on the main process only."""
        if distributed.is_main_process():
            trainer.add_event_handler(TrainerEvents.OPENED, self._open)
            trainer.add_event_handler(TrainerEvents.LOSSES_READ, self._write_losses)
            trainer.add_event_handler(TrainerEvents.VALIDATED, self._write_dice)

    def _open(self, trainer: SemiSupervisedTrainer[Any]) -> None:
        # A killed run logged steps past its checkpoint, which are now repeated.
        writer = SummaryWriter(trainer.output_dir, purge_step=trainer.state.iteration + 1, flush_secs=10)
        self._writer = trainer.resources.enter_context(writer)

    def _write_losses(self, trainer: SemiSupervisedTrainer[Any]) -> None:
        interval = max(trainer.max_iterations // MAX_LOGGED_STEPS, 1)
        for iteration, losses in trainer.recent_losses.items():
            for name, value in losses.items() if iteration % interval == 0 else ():
                self._writer.add_scalar(f"train/{name}", value, iteration)

    def _write_dice(self, trainer: SemiSupervisedTrainer[Any]) -> None:
        self._writer.add_scalar("validation/dice", trainer.state.metrics["validation_dice"], trainer.state.iteration)
