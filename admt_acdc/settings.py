"""AD-MT's settings."""

from typing import Literal

from common.base.validation import NonNegativeFloat, NonNegativeInt, PositiveInt, Probability, ProperFraction
from common.settings import WeightedLossSettings

Conflicts = Literal["drop", "average", "entropy", "ccm"]


class ADMTSettings(WeightedLossSettings):
    """The training settings of AD-MT. The defaults are those of the published 3D runs.

    Args:
        teachers: "first" or "second" trains Mean Teacher with that teacher's strong view.
        turns: Whether teacher periods have a random or a fixed length.
        max_turn: T_max, the maximum length of a teacher period. The default is half an epoch.
        conflicts: How voxels are labelled on which the teachers disagree.
        weak_passes: With "evaluation", teachers run in evaluation mode, and the student skips the weak view.
        paste_share: The probability of copy-paste in a step of the second teacher.
        paste_source: Whether the pasted box comes from another unlabelled sample, or from a labelled one as in BCP.
        threshold: τ, the confidence threshold of pseudo-labels.
        unlabeled_loss: Dice, cross-entropy, or their mean.
        unlabeled_weight: λ, the weight of the unlabelled loss after its ramp-up.
        ramp_share: The fraction of the run that the ramp-up takes.
        ema_decay: The maximum EMA decay.
        ema_warmup: R, the number of updates in which a teacher copies the student.
    """

    teachers: Literal["both", "first", "second"] = "both"
    turns: Literal["random", "fixed"] = "random"
    max_turn: PositiveInt | None = None
    conflicts: Conflicts = "ccm"
    weak_passes: Literal["training", "evaluation"] = "training"
    paste_share: Probability = 1
    paste_source: Literal["unlabeled", "labeled"] = "unlabeled"
    threshold: Probability = 0.8
    unlabeled_loss: Literal["dice", "ce", "both"] = "ce"
    unlabeled_weight: NonNegativeFloat = 2.0
    ramp_share: Probability = 0.4
    ema_decay: ProperFraction = 0.99
    ema_warmup: NonNegativeInt = 40
