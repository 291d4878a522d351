"""MCF's settings."""

from typing import ClassVar, Literal

from common.base.validation import NonNegativeFloat, PositiveFloat
from common.settings import WeightedLossSettings


class MCFSettings(WeightedLossSettings):
    """The training settings of MCF. The defaults are the paper's.

    Args:
        use_cdr: Whether to use contrastive discrepancy review (CDR).
        rectification_loss: The loss of CDR: mean squared error or cross-entropy.
        rectification_weight: β, the weight of that loss.
        use_dcplg: Whether to use dynamic competitive pseudo-label generation (DCPLG).
        use_consistency: Whether to use mutual consistency instead of DCPLG.
        temperature: T, which sharpens the pseudo-labels.
    """

    network_count: ClassVar[int] = 2

    use_cdr: bool = True
    rectification_loss: Literal["mse", "ce"] = "mse"
    rectification_weight: NonNegativeFloat = 0.5
    use_dcplg: bool = True
    use_consistency: bool = False
    temperature: PositiveFloat = 0.1

    @property
    def needs_unlabeled(self) -> bool:
        return self.use_unlabeled and (self.use_dcplg or self.use_consistency)
