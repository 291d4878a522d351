"""CPS: two networks with different initial weights learn from each other's arg-max."""

from typing import Any, ClassVar

from torch import Tensor

from common.data.batch import Batch
from common.settings import WeightedLossSettings
from common.training.losses import LossKind, segmentation_loss
from common.training.pseudo_labels import compute_pseudo_labels
from common.training.trainer import SemiSupervisedTrainer


class CPSSettings(WeightedLossSettings):
    """The training settings of CPS. The defaults are those of SSL4MIS, which adapted it to medical scans.

    Args:
        unlabeled_loss: The loss to the other network's pseudo-labels: Dice, cross-entropy, or their mean.
        cross_on_labeled: Whether the labelled samples have that loss too, as in the authors' code.
    """

    network_count: ClassVar[int] = 2

    unlabeled_loss: LossKind = "ce"
    cross_on_labeled: bool = False


class CPSTrainer(SemiSupervisedTrainer[CPSSettings]):
    """Trains two networks, whose mean is the model. The arguments are those of `SemiSupervisedTrainer`."""

    method_name = "CPS"
    settings_class = CPSSettings
    is_capturable = True

    def prepare_step(self, batch: Batch) -> dict[str, Any]:
        """Evaluate the schedule of the unlabelled loss, which does not depend on `batch`."""
        return {"weight": self.settings.compute_unlabeled_weight(self.progress)}

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return L_s + λ L_cps on `batch`, each summed over the two networks."""
        kind, sizes = self.settings.unlabeled_loss, [batch.num_labeled, batch.num_unlabeled]
        outputs = [self.logits(network, batch.images).split(sizes) for network in self.network.members]
        first, second = (segmentation_loss(on_labeled, batch.labels, batch.known) for on_labeled, _ in outputs)
        supervised = first + second
        if not batch.num_unlabeled:
            return {"loss": supervised}

        cross = supervised.new_zeros(())
        for (on_labeled, on_unlabeled), (peer_labeled, peer_unlabeled) in zip(outputs, outputs[::-1], strict=True):
            labels, kept = compute_pseudo_labels(peer_unlabeled.detach().softmax(dim=1), batch)
            cross = cross + segmentation_loss(on_unlabeled, labels, kept, kind)
            if self.settings.cross_on_labeled:
                cross = cross + segmentation_loss(on_labeled, peer_labeled.detach().max(dim=1).indices, kind=kind)
        loss = supervised + self.get_inputs(batch)["weight"] * cross
        return {"loss": loss, "supervised": supervised, "unlabeled": cross}
