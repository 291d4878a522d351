"""MCF's training step."""

from typing import Any

from torch import Tensor

from common.data.batch import Batch
from common.training.losses import dice_loss, one_hot, segmentation_loss
from common.training.trainer import SemiSupervisedTrainer
from mcf_la.cdr import compute_rectification_loss, find_discrepancy
from mcf_la.dcplg import compute_consistency_loss, compute_pseudo_label_loss
from mcf_la.settings import MCFSettings


class MCFTrainer(SemiSupervisedTrainer[MCFSettings]):
    """Trains two subnets on one batch. They have no parameter in common, so their losses can be summed.

    The arguments are those of `SemiSupervisedTrainer`, with `MCFSettings`.
    """

    method_name = "MCF"
    settings_class = MCFSettings
    is_capturable = True

    def prepare_step(self, batch: Batch) -> dict[str, Any]:
        """Evaluate the schedule of the unlabelled loss, which does not depend on `batch`."""
        return {"weight": self.settings.compute_unlabeled_weight(self.progress)}

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the losses of equations 7 and 8 on `batch`, summed over the subnets."""
        settings = self.settings
        outputs = [self.logits(subnet, batch.images) for subnet in self.network.members]
        labeled = [logits[: batch.num_labeled] for logits in outputs]
        unlabeled_a, unlabeled_b = (logits[batch.num_labeled :] for logits in outputs)
        targets = one_hot(batch.labels, settings.plan.num_classes)

        dice_a, dice_b = (dice_loss(logits.softmax(dim=1)[:, 1:], targets[:, 1:], batch.known) for logits in labeled)
        entropy_a, entropy_b = (segmentation_loss(logits, batch.labels, batch.known, "ce") for logits in labeled)
        terms = {"dice": dice_a + dice_b, "cross_entropy": entropy_a + entropy_b}
        loss = terms["dice"] + terms["cross_entropy"]

        if settings.use_cdr:
            mask = find_discrepancy(*labeled) & (True if batch.known is None else batch.known)
            review_a, review_b = (
                compute_rectification_loss(logits, targets, mask, settings.rectification_loss) for logits in labeled
            )
            terms["rectification"] = review_a + review_b
            loss = loss + settings.rectification_weight * terms["rectification"]

        if batch.num_unlabeled:
            if settings.use_consistency:
                terms["unlabeled"] = compute_consistency_loss(unlabeled_a, unlabeled_b)
            else:
                terms["a_teaches"] = self.over_whole_batch(dice_a - dice_b) < 0
                terms["unlabeled"] = compute_pseudo_label_loss(
                    unlabeled_a, unlabeled_b, terms["a_teaches"], settings.temperature, batch.foreground_prior
                )
            loss = loss + self.get_inputs(batch)["weight"] * terms["unlabeled"]

        return {"loss": loss, **terms}
