"""An active-learning round in semiseg's app, with its progress in a file that the server reads."""

import logging
import math
import time
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from common.base.errors import InputError
from common.schemas.bundle_paths import TRAIN_CONFIG
from common.training.trainer import SemiSupervisedTrainer, TrainerEvents
from semiseg.api import train
from semiseg.config.resolution import ITERATIONS_PER_EPOCH
from semiseg.label.planning import complete_plan
from semiseg.label.rounds import VALIDATION_FILENAME
from semiseg.label.studies import Studies, edit_json_state, read_json_state

DEFAULT_EPOCHS = 100

logger = logging.getLogger("semiseg")


class ProgressRecorder(logging.Handler):
    """Writes the run's log and the values of Slicer's two progress bars to `path`, under Slicer's keys."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.lines: list[str] = []

    def update_state(self, **values: object) -> None:
        with edit_json_state(self.path) as state:
            state |= values

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())
        self.update_state(log=self.lines)

    def attach(self, trainer: SemiSupervisedTrainer[Any]) -> None:
        trainer.add_event_handler(TrainerEvents.LOSSES_READ, self._record_epoch)
        trainer.add_event_handler(TrainerEvents.VALIDATED, self._record_dice)

    def _record_epoch(self, trainer: SemiSupervisedTrainer[Any]) -> None:
        total = math.ceil(trainer.max_iterations / ITERATIONS_PER_EPOCH)
        self.update_state(epoch=trainer.state.iteration // ITERATIONS_PER_EPOCH, total_epochs=total)

    def _record_dice(self, trainer: SemiSupervisedTrainer[Any]) -> None:
        best = read_json_state(self.path).get("best_metric", 0)
        self.update_state(best_metric=max(best, trainer.state.metrics["validation_dice"]))


def train_round(bundle: Path, studies: Studies, epochs: int, path: Path) -> dict[str, Any]:
    """Train `bundle` on `studies` for `epochs`, write the progress to `path`, and return its final state."""
    progress, start_time = ProgressRecorder(path), time.monotonic()
    path.unlink(missing_ok=True)
    logger.setLevel(logging.INFO)
    logger.addHandler(progress)
    try:
        progress.update_state(epoch=0, total_epochs=epochs)
        complete_plan(bundle, studies)
        handlers = ConfigParser.load_config_file(bundle / TRAIN_CONFIG)["train"]["handlers"]
        # MONAI Label shows only the last few log lines, which the progress bar would fill.
        handlers = [handler for handler in handlers if handler != {"_target_": "semiseg.ProgressBar"}]
        overrides = {"train#handlers": [*handlers, progress], "max_iterations": epochs * ITERATIONS_PER_EPOCH}
        run_directory = train(bundle, dataset_dir=studies.root, split="studies", logging_file=False, **overrides)
    except InputError as error:
        progress.update_state(error=str(error))
        raise
    finally:
        logger.removeHandler(progress)
    if validation_dice := read_json_state(run_directory / VALIDATION_FILENAME):
        progress.update_state(best_metric=max(validation_dice.values()))  # The Dice of the installed weights.
    progress.update_state(total_time=time.strftime("%H:%M:%S", time.gmtime(time.monotonic() - start_time)))
    return read_json_state(path)
