"""The base classes of the methods in this package's subpackages."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from common.base.validation import NonNegativeFloat, ProperFraction
from common.data.batch import Batch
from common.settings import WeightedLossSettings
from common.training.ema import update_teacher
from common.training.trainer import SemiSupervisedTrainer


class TeacherSettings(WeightedLossSettings):
    """The settings of a method with one EMA teacher.

    Args:
        ema_decay: The maximum EMA decay.
        teacher_statistics: The statistics of the teacher's batch normalisation. "batch" is training mode.
        teacher_noise: The standard deviation of the Gaussian noise on the teacher's input, which is clipped at 2σ.
    """

    ema_decay: ProperFraction = 0.99
    teacher_statistics: Literal["batch", "running"] = "batch"
    teacher_noise: NonNegativeFloat = 0.1


class TeacherTrainer[MethodSettings: TeacherSettings](SemiSupervisedTrainer[MethodSettings]):
    """Trains one `student`, which is the model. Its EMA `teacher` exists only if the run uses unlabelled scans."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        (self.student,) = self.network.members
        if self.settings.needs_unlabeled:
            self.teacher = self.create_teacher(self.student)

    def prepare_step(self, batch: Batch) -> dict[str, Any]:
        """Evaluate the schedules. The teacher is the student's cumulative mean until its decay reaches `ema_decay`."""
        return {
            "weight": self.settings.compute_unlabeled_weight(self.progress),
            "ema_decay": min(self.settings.ema_decay, 1 - 1 / (self.steps_done + 1)),
        }

    def after_update(self, batch: Batch) -> None:
        """Update the teacher with the decay of the step on `batch`."""
        if self.settings.needs_unlabeled:
            update_teacher(self.teacher, self.student, self.get_inputs(batch)["ema_decay"])

    @torch.no_grad()
    def sample_teacher(self, batch: Batch) -> Tensor:
        """Return the teacher's softmax on `batch.teacher_images`, with new input noise and new dropout masks."""
        settings, images = self.settings, batch.teacher_images
        for module in self.teacher.train().modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.train(settings.teacher_statistics == "batch")
        if settings.teacher_noise:
            images = images + settings.teacher_noise * torch.randn_like(images).clamp_(-2, 2)
        return self.logits(self.teacher, images).softmax(dim=1)
