"""MCF: Mutual Correction Framework for Semi-Supervised Medical Image Segmentation (Wang et al., CVPR 2023)."""

from mcf_la.settings import MCFSettings
from mcf_la.trainer import MCFTrainer

__all__ = ["MCFSettings", "MCFTrainer"]
