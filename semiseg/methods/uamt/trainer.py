"""UA-MT: Mean Teacher on the voxels at which Monte Carlo dropout finds the teacher certain."""

import math
from typing import Any

import torch
from torch import Tensor

from common.base.validation import PositiveFloat, PositiveInt
from common.data.batch import Batch
from common.training.losses import consistency_loss, segmentation_loss
from common.training.pseudo_labels import compute_soft_targets
from common.training.schedules import gaussian_ramp
from semiseg.methods.base import TeacherSettings, TeacherTrainer

INITIAL_THRESHOLD_FRACTION = 0.75


class UAMTSettings(TeacherSettings):
    """The training settings of UA-MT. The defaults are those of the authors' code.

    Args:
        uncertainty_passes: T, the number of stochastic forward passes that estimate the uncertainty.
        max_uncertainty: U_max in nats. The entropy threshold H rises from 3/4 of it to all of it over the run.
    """

    uncertainty_passes: PositiveInt = 8
    max_uncertainty: PositiveFloat = math.log(2)


class UAMTTrainer(TeacherTrainer[UAMTSettings]):
    """The arguments are those of `SemiSupervisedTrainer`, with `UAMTSettings`."""

    method_name = "UA-MT"
    settings_class = UAMTSettings
    is_capturable = True

    def prepare_step(self, batch: Batch) -> dict[str, Any]:
        """Add the entropy threshold H to the scheduled values of the step on `batch`."""
        fraction = INITIAL_THRESHOLD_FRACTION + (1 - INITIAL_THRESHOLD_FRACTION) * gaussian_ramp(self.progress)
        return super().prepare_step(batch) | {"threshold": fraction * self.settings.max_uncertainty}

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the supervised loss on `batch`, plus λ times the squared error to the teacher where u < H."""
        logits = self.logits(self.student, batch.images)
        supervised = segmentation_loss(logits[: batch.num_labeled], batch.labels, batch.known)
        if not batch.num_unlabeled:
            return {"loss": supervised}

        inputs, probabilities = self.get_inputs(batch), batch.from_weak(self.sample_teacher(batch))
        is_certain = self.estimate_uncertainty(batch) < inputs["threshold"]
        targets, kept = compute_soft_targets(probabilities, batch, is_certain)
        unlabeled = consistency_loss(logits[batch.num_labeled :], targets, kept)
        loss = supervised + inputs["weight"] * unlabeled
        return {"loss": loss, "supervised": supervised, "unlabeled": unlabeled, "kept": kept.float().mean()}

    def estimate_uncertainty(self, batch: Batch) -> Tensor:
        """Return u = −Σ μ ln μ as (unlabelled, *patch), where μ is the mean of T teacher passes on `batch`."""
        mean = torch.stack([self.sample_teacher(batch) for _ in range(self.settings.uncertainty_passes)]).mean(dim=0)
        return torch.special.entr(batch.from_weak(mean)).sum(dim=1)
