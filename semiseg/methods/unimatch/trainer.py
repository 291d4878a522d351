"""UniMatch: the prediction on a weak view supervises two strong views and a feature-perturbed weak view."""

from dataclasses import replace
from typing import Any, Self

import torch
from pydantic import model_validator
from torch import Tensor

from common.base.validation import NonNegativeFloat, Probability, ProperFraction
from common.data.batch import Batch
from common.networks.perturbation import append_perturbed_features
from common.settings import WeightedLossSettings
from common.training.losses import LossKind, segmentation_loss
from common.training.pseudo_labels import compute_pseudo_labels
from common.training.trainer import SemiSupervisedTrainer
from common.transforms.jitter import IntensityJitter
from common.transforms.mixing import CopyPaste

STRONG_VIEW_COUNT = 2
BLUR_PROBABILITY = 0.5


class UniMatchSettings(WeightedLossSettings):
    """The training settings of UniMatch. The defaults are those of the published ACDC runs.

    Args:
        threshold: τ, the confidence threshold of pseudo-labels.
        unlabeled_loss: Dice, cross-entropy, or their mean.
        paste_share: The probability of CutMix for each sample of a strong view.
        feature_dropout: The probability of channel dropout on the encoder's outputs. With 0, that stream is omitted.
    """

    threshold: Probability = 0.95
    unlabeled_loss: LossKind = "dice"
    paste_share: Probability = 0.5
    feature_dropout: ProperFraction = 0.5
    unlabeled_weight: NonNegativeFloat = 1
    ramp_share: Probability = 0

    @model_validator(mode="after")
    def _check_feature_dropout(self) -> Self:
        if self.needs_unlabeled and self.feature_dropout and "custom" in self.plan.networks:
            raise ValueError(f"feature_dropout: should be 0 for a custom network (got {self.feature_dropout})")
        return self


class UniMatchTrainer(SemiSupervisedTrainer[UniMatchSettings]):
    """Trains one network, with no teacher. The arguments are those of `SemiSupervisedTrainer`."""

    method_name = "UniMatch"
    settings_class = UniMatchSettings
    is_capturable = True

    def prepare_step(self, batch: Batch) -> dict[str, Any]:
        """Sample the intensity change and the CutMix of each strong view of `batch`."""
        settings, images = self.settings, batch.unlabeled_images
        views = range(STRONG_VIEW_COUNT if batch.num_unlabeled else 0)
        noise_scale = settings.appearance_change
        return {
            "weight": settings.compute_unlabeled_weight(self.progress),
            "jitters": [IntensityJitter.sample(self.random, images, noise_scale, BLUR_PROBABILITY) for _ in views],
            "pastes": [CopyPaste.sample_cutmix(self.random, images, settings.paste_share) for _ in views],
        }

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return (L_s + L_u) / 2 on `batch`, where L_u = L_fp / 2 + (L_s1 + L_s2) / 4."""
        settings, (network,) = self.settings, self.network.members
        if not batch.num_unlabeled:
            return {"loss": segmentation_loss(self.logits(network, batch.images), batch.labels, batch.known)}

        inputs, threshold, kind = self.get_inputs(batch), settings.threshold, settings.unlabeled_loss
        with append_perturbed_features(network, batch.num_labeled, settings.feature_dropout):
            logits = self.logits(network, torch.cat([batch.labeled_images, batch.teacher_images]))
        on_labeled, on_weak, on_perturbed = logits.tensor_split([batch.num_labeled, len(batch.images)])
        jitters, pastes = inputs["jitters"], inputs["pastes"]
        views = [paste(jitter(batch.unlabeled_images)) for jitter, paste in zip(jitters, pastes, strict=True)]
        probabilities = on_weak.detach().softmax(dim=1)

        aligned, strong_losses = batch.from_weak(probabilities), []
        for on_strong, paste in zip(self.logits(network, torch.cat(views)).chunk(len(views)), pastes, strict=True):
            labels, kept = compute_pseudo_labels(paste(aligned), batch, threshold, from_weak=True, mix=paste)
            strong_losses.append(segmentation_loss(on_strong, labels, kept, kind))
        terms = {"strong": torch.stack(strong_losses).mean()}
        if settings.feature_dropout:  # The prior is on the grid of the strong views.
            weak_batch = batch if batch.sampling_grid is None else replace(batch, foreground_prior=None)
            labels, kept = compute_pseudo_labels(probabilities, weak_batch, threshold)
            terms["feature"] = segmentation_loss(on_perturbed, labels, kept, kind)

        supervised = segmentation_loss(on_labeled, batch.labels, batch.known)
        unlabeled = torch.stack([*terms.values()]).mean()
        loss = (supervised + inputs["weight"] * unlabeled) / 2
        return {"loss": loss, "supervised": supervised, "unlabeled": unlabeled, "kept": kept.float().mean(), **terms}
