"""Whole-scan predictions of the unlabelled cases, which guide patch sampling and constrain pseudo-labels."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from torch import Tensor
from torch.utils._pytree import tree_map_only

from common.data.batch import BatchLoader
from common.data.foreground import POINTS_PER_CLASS, ForegroundEstimate, dilate_mask, sample_foreground_points
from common.inference.connectivity import ConnectivityEvidence
from common.inference.sliding_window import InferenceOptions
from common.training.options import TrainerOptions
from common.training.trainer import SemiSupervisedTrainer

# As fractions of the run: when predictions become good enough to use, and when an estimate is refreshed.
START_FRACTION, REFRESH_INTERVAL = 0.25, 0.15
# The voxels that may be predicted for each voxel trained on. It keeps estimation near a tenth of the time.
VOXEL_BUDGET = 0.5


class ForegroundOptions(TrainerOptions, InferenceOptions):
    """The foreground prior of pseudo-labels.

    Args:
        confine_pseudo_labels: With `largest_component`, label voxels far from the estimated foreground as background.
    """

    confine_pseudo_labels: bool = False


class ForegroundEstimator:
    """Before each batch, predicts those of its unlabelled cases whose estimate is missing or stale, within a budget.

    A patch cannot show whether it holds the largest connected component, but the whole scan can.
    Estimates depend on the weights at the time, so checkpoints store them.

    Args:
        settings: The batch sizes, the plan and the options that need estimates.
        loader: Receives the estimates.
        predict: Maps a preprocessed image to its mask.
        evidence: With `largest_component: auto`, it receives the masks and decides whether there is a prior.
    """

    def __init__(
        self,
        settings: ForegroundOptions,
        loader: BatchLoader,
        predict: Callable[[Tensor], Tensor],
        evidence: ConnectivityEvidence | None = None,
    ) -> None:
        self.settings, self.loader, self.predict, self.evidence = settings, loader, predict, evidence
        self.spent_voxels = 0
        batch_size = settings.labeled_batch_size + settings.unlabeled_batch_size
        self.voxels_per_step = VOXEL_BUDGET * batch_size * math.prod(settings.plan.patch_size)
        self.is_needed = settings.foreground_share > 0 or (evidence.has_candidates if evidence else self.has_prior)

    @property
    def has_prior(self) -> bool:
        settings, evidence = self.settings, self.evidence
        is_connected = (
            evidence.are_all_classes_connected() if evidence else settings.largest_component in (True, "joint")
        )
        return settings.confine_pseudo_labels and is_connected

    def attach(self, trainer: SemiSupervisedTrainer[Any]) -> None:
        trainer.checkpointed["scout"] = self
        if self.evidence:
            trainer.checkpointed["connectivity"] = self.evidence
        if self.is_needed:
            trainer.add_event_handler(Events.GET_BATCH_STARTED, self._update_after_warmup)

    def _update_after_warmup(self, trainer: SemiSupervisedTrainer[Any]) -> None:
        if trainer.is_past_warmup(trainer.state.iteration):
            self.update(trainer.state.iteration, trainer.max_iterations)

    def update(self, step: int, step_count: int) -> None:
        """Refresh the estimates that the batch of `step` needs, in a run of `step_count` steps."""
        estimates, sampler, plan = self.loader.estimates, self.loader.unlabeled, self.settings.plan
        for index, _ in sampler.get_samples(step):
            previous = estimates.get(index)
            due_step = previous["step"] + REFRESH_INTERVAL * step_count if previous else START_FRACTION * step_count
            if step >= due_step and self.spent_voxels <= step * self.voxels_per_step:
                # A checkpoint may be saved during the prediction, so the state changes only after it.
                mask = self.predict(sampler.cases[index].image).to(self.settings.float64_device)
                self.spent_voxels += self._count_window_voxels(mask.shape)
                values = mask.cpu().numpy().copy()
                if self.evidence:
                    self.evidence.add_prediction(int(index), values)
                    # Post-processing keeps large and confident false positives, but training would reinforce them.
                    self.evidence.remove_fragments(values)
                points, mask = sample_foreground_points(values, ignored=0), torch.from_numpy(values).to(mask.device)
                # A class that is absent from the mask may be a false negative, which the prior must not rule out.
                has_all_classes = len(points) == POINTS_PER_CLASS * (plan.num_classes - 1)
                cells = dilate_mask(mask, plan.spatial_dims) if self.has_prior and has_all_classes else None
                estimates[index] = ForegroundEstimate(points=points, surroundings=cells, step=step)

    def estimate_total_voxels(self, step_count: int) -> float:
        """Return the number of voxels that a run of `step_count` steps would predict without a budget."""
        start_fraction = max(START_FRACTION, self.settings.get_warmup_share(step_count))
        refresh_count = math.ceil((1 - start_fraction) / REFRESH_INTERVAL)
        sizes = [case.grid.size for case in self.loader.unlabeled.cases]
        return self.is_needed * refresh_count * sum(map(self._count_window_voxels, sizes))

    def state_dict(self) -> dict[str, Any]:
        return {
            "findings": tree_map_only(np.ndarray, torch.from_numpy, self.loader.estimates),
            "spent_voxels": self.spent_voxels,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.loader.estimates = tree_map_only(Tensor, Tensor.numpy, state_dict["findings"])
        self.spent_voxels = state_dict["spent_voxels"]

    def _count_window_voxels(self, size: Sequence[int]) -> int:
        """Count the voxels of the windows that cover an image of `size` with an overlap of one half."""
        window = self.settings.plan.window
        counts = [max(math.ceil(2 * length / width) - 1, 1) for length, width in zip(size, window, strict=False)]
        return math.prod([*counts, *window, *size[len(window) :]])
