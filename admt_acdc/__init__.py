"""AD-MT: Alternate Diverse Teaching for Semi-supervised Medical Image Segmentation (Zhao et al., ECCV 2024)."""

from admt_acdc.settings import ADMTSettings
from admt_acdc.trainer import ADMTTrainer

__all__ = ["ADMTSettings", "ADMTTrainer"]
