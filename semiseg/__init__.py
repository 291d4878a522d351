"""Semi-supervised segmentation of medical scans, as MONAI bundles.

Exports load on first use, so that the CLI starts without importing PyTorch and MONAI. The imports below give
them their types, and are also the table that `__getattr__` reads.
"""

import ast
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

__version__ = "0.2.0"
# A literal, so that type checkers accept the imports below as re-exports.
__all__ = [
    "Batch", "CachedDataset", "CopyPaste", "Evaluation", "EvaluationSettings", "ForMonaiLabeld", "InputError",
    "IntensityJitter", "KeepLargestd", "LightNet", "LoadScand", "MaskEvaluator", "MaskMetric", "Muon", "NormalizeScand",
    "PolynomialDecay", "Prediction", "PredictionSettings", "Predictor", "ProgressBar", "RandAppearanced", "RandPatchd",
    "RandTurnedd", "RandWarpedPatchd", "ResNet18Net", "ResVNet", "ResampleScand", "ResizeToPatchd",
    "SemiSupervisedTrainer", "StepDecay", "StridedNet", "TensorBoardLog", "ToLabelValuesd", "Training",
    "TrainingSettings", "UNet", "VNet", "WindowInferer", "apply_foreground_prior", "benchmark", "build_model",
    "by_recipe", "check", "compare", "compute_pseudo_labels", "copy_bundle", "dice_loss", "download", "evaluate",
    "gaussian_ramp", "join_ranks", "leave_ranks", "masked_mean", "new", "one_hot", "pack", "plan_and_train", "predict",
    "read_settings", "score", "segment", "segmentation_loss", "select", "serve", "train", "update_teacher",
]  # fmt: skip

if TYPE_CHECKING:
    from common.base.errors import InputError
    from common.data.batch import Batch
    from common.data.cache import CachedDataset
    from common.inference.evaluator import MaskEvaluator
    from common.inference.sliding_window import WindowInferer
    from common.metrics.mask_metric import MaskMetric
    from common.networks.light import LightNet, StridedNet
    from common.networks.resnet import ResNet18Net
    from common.networks.resvnet import ResVNet
    from common.networks.unet import UNet
    from common.networks.vnet import VNet
    from common.runtime.distributed import join_ranks, leave_ranks
    from common.settings import EvaluationSettings, PredictionSettings, TrainingSettings
    from common.training.ema import update_teacher
    from common.training.handlers.logging import ProgressBar, TensorBoardLog
    from common.training.losses import dice_loss, masked_mean, one_hot, segmentation_loss
    from common.training.muon import Muon
    from common.training.pseudo_labels import apply_foreground_prior, compute_pseudo_labels
    from common.training.schedules import PolynomialDecay, StepDecay, gaussian_ramp
    from common.training.trainer import SemiSupervisedTrainer
    from common.transforms.intensity import RandAppearanced
    from common.transforms.jitter import IntensityJitter
    from common.transforms.mixing import CopyPaste
    from common.transforms.postprocessing import KeepLargestd, ToLabelValuesd
    from common.transforms.preprocessing import LoadScand, NormalizeScand, ResampleScand
    from common.transforms.spatial import RandPatchd, RandTurnedd, ResizeToPatchd
    from common.transforms.warping import RandWarpedPatchd
    from semiseg.api import evaluate, predict, train
    from semiseg.bundle.rendering import copy_bundle
    from semiseg.commands.benchmark.running import benchmark
    from semiseg.commands.check import check
    from semiseg.commands.compare.comparison import compare
    from semiseg.commands.create import new
    from semiseg.commands.download import download
    from semiseg.commands.pack.packing import pack
    from semiseg.commands.score.scoring import score
    from semiseg.commands.segment.pipeline import segment
    from semiseg.commands.select import select
    from semiseg.config.components import build_model, by_recipe
    from semiseg.config.monai_adapter import read_settings
    from semiseg.label.planning import plan_and_train
    from semiseg.label.serving import serve
    from semiseg.label.stock import ForMonaiLabeld
    from semiseg.predictor import Predictor
    from semiseg.workflows.evaluation import Evaluation
    from semiseg.workflows.prediction import Prediction
    from semiseg.workflows.training import Training
else:
    _MODULE_BY_NAME = {
        alias.name: node.module
        for block in ast.parse(Path(__file__).read_bytes()).body
        if isinstance(block, ast.If)
        for node in block.body
        for alias in node.names
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'semiseg' has no attribute {name!r}")
        if (path := import_module("common").__file__) and Path(path).parents[1] != Path(__file__).parents[1]:
            raise ImportError(f"{path} shadows semiseg's package 'common'. Rename it, or run from another directory.")
        return getattr(import_module(_MODULE_BY_NAME[name]), name)

    def __dir__() -> list[str]:
        return __all__
