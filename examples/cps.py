"""Cross pseudo supervision (Chen et al., CVPR 2021): two networks learn from each other's arg-max."""

from pydantic import NonNegativeFloat
from torch import Tensor

import semiseg


class CPSSettings(semiseg.TrainingSettings):
    """Each field becomes a checked setting, such as `--cross_weight 0.5`."""

    cross_weight: NonNegativeFloat = 0.1


class CPSTrainer(semiseg.SemiSupervisedTrainer[CPSSettings]):
    settings_class = CPSSettings

    def losses(self, batch: semiseg.Batch) -> dict[str, Tensor]:
        if len(self.network.members) != 2:
            raise semiseg.InputError("networks: cross pseudo supervision trains exactly two.")
        first, second = (self.logits(network, batch.images) for network in self.network.members)

        labeled = slice(batch.num_labeled)
        supervised = semiseg.segmentation_loss(first[labeled], batch.labels, batch.known)
        supervised += semiseg.segmentation_loss(second[labeled], batch.labels, batch.known)
        if not batch.num_unlabeled:
            return {"loss": supervised}

        first, second = first[batch.num_labeled :], second[batch.num_labeled :]
        cross = semiseg.segmentation_loss(first, *semiseg.compute_pseudo_labels(second.softmax(1), batch), "ce")
        cross += semiseg.segmentation_loss(second, *semiseg.compute_pseudo_labels(first.softmax(1), batch), "ce")
        weight = self.settings.cross_weight * semiseg.gaussian_ramp(self.progress)
        return {"loss": supervised + weight * cross, "supervised": supervised, "cross": cross}
