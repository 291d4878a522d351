"""Validation during training, which keeps the best weights."""

import logging
from collections.abc import Callable
from typing import Any

from ignite.engine import Events
from torch import Tensor

from common.training.trainer import SemiSupervisedTrainer, TrainerEvents

MIN_GAP = 100

logger = logging.getLogger("semiseg")


def is_validation_due(iteration: int, max_iterations: int, interval: int) -> bool:
    """Return true at each `interval` and at `max_iterations`, but never twice within `MIN_GAP` iterations."""
    is_periodic = iteration > 0 and iteration % interval == 0 and max_iterations - iteration >= MIN_GAP
    return is_periodic or iteration == max_iterations


class ValidationHandler:
    """Calls `compute_dice` when it is due. In a tie, the later weights are selected."""

    def __init__(self, compute_dice: Callable[[], float]) -> None:
        self.compute_dice = compute_dice
        self.last_iteration = self.best_iteration = 0
        self.best_dice = -1.0
        self.best_state: dict[str, Tensor] = {}

    def attach(self, trainer: SemiSupervisedTrainer[Any]) -> None:
        trainer.checkpointed["validation"] = self
        # Also on opening: a run that was stopped while validating must repeat that validation.
        trainer.add_event_handler(TrainerEvents.OPENED, self._validate_if_due)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._validate_if_due)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("last_iteration", "best_iteration", "best_dice", "best_state")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)

    def _validate_if_due(self, trainer: SemiSupervisedTrainer[Any]) -> None:
        iteration, interval = trainer.state.iteration, trainer.settings.validation_interval
        if iteration == self.last_iteration or not is_validation_due(iteration, trainer.max_iterations, interval):
            return
        trainer.read_losses()
        dice = trainer.state.metrics["validation_dice"] = self.compute_dice()
        self.last_iteration = iteration
        if dice >= self.best_dice:
            self.best_iteration, self.best_dice = iteration, dice
            self.best_state = {name: value.to("cpu", copy=True) for name, value in trainer.network.state_dict().items()}
        logger.info("Validation Dice at iteration %d: %.4f", iteration, dice)
        trainer.fire_event(TrainerEvents.VALIDATED)
