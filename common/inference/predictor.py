"""From an image in memory to its mask. Prediction, evaluation and the server all use this class."""

import logging
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from monai.inferers import Inferer
from monai.networks import eval_mode
from monai.transforms import Compose, Transform
from torch import Tensor, nn

from common.base.errors import InputError
from common.datasets.case import Case
from common.inference.applicability import find_geometry_error, find_intensity_error
from common.inference.plausibility import compare_volumes, find_mask_warnings
from common.inference.quality import ConfidenceMeter, estimate_class_quality
from common.inference.sliding_window import InferenceOptions, WindowInferer
from common.io.geometry import ResamplingGeometry, get_effective_geometry
from common.io.image import Image, TimeSeriesError
from common.io.readers import read_image
from common.io.time_series import split_frames
from common.schemas.provenance import ConnectedStructure, TrainingRanges
from common.transforms.preprocessing import Item, apply_transform, check_planned_geometry

MIN_LOGGED_FRACTION = 0.1  # Of a mask. Nearly every mask loses a few voxels, which only quality.csv lists.

logger = logging.getLogger("semiseg")


@dataclass(frozen=True)
class MaskReview:
    """What is known about a mask without a reference.

    Args:
        class_voxels: The voxel count of each foreground class.
        removed_components: The voxel count of each connected component that post-processing removed.
        warnings: The reasons to distrust the mask.
        class_quality: The result of `estimate_class_quality`.
    """

    class_voxels: list[int]
    removed_components: list[int]
    warnings: list[str]
    class_quality: dict[int, float]

    @property
    def quality(self) -> float:
        """The mean quality of the classes, from 0 to 1. An empty mask has 0."""
        return fmean(self.class_quality.values() or [0])


@dataclass
class Predictor:
    """Preprocessing, inference and post-processing, which callers can also run as separate stages.

    Args:
        settings: The plan, the weights and the device.
        network: Maps images to probabilities.
        inferer: Applies `network` to a whole image.
        postprocessing: Converts the probabilities under "pred" to a mask.
        preprocessing: Starts with `LoadScand`. None if the images are preprocessed already, as cached cases are.
        connected_structures: The structures that `largest_component: auto` post-processes.
        estimates_quality: Whether `infer` measures the confidence that `MaskReview.class_quality` needs.
    """

    settings: InferenceOptions
    network: nn.Module
    inferer: Inferer
    postprocessing: Transform
    preprocessing: Compose | None = None
    connected_structures: tuple[ConnectedStructure, ...] = ()
    estimates_quality: bool = True

    def predict(self, image: Image) -> Tensor:
        """Return the mask of `image` in label values, on its native voxel grid."""
        return self.predict_item(image)["pred"][0]

    def predict_item(self, image: Image, with_probabilities: bool = False) -> Item:
        """Run every stage on `image`, and return the outputs of `preprocess` and `infer`."""
        item = self.preprocess(self.load({"image": image}), "image")
        item |= self.infer(item.pop("image"), item["grid"], with_probabilities)
        self.review_mask(item["pred"][0].cpu().numpy(), item, "image")
        return item

    def load(self, item: dict[str, Any]) -> Item:
        """Apply the first preprocessing transform to `item`. It runs no PyTorch operator, so any thread may call it."""
        assert self.preprocessing is not None
        return apply_transform(self.preprocessing, item, end=1)

    def load_frames(self, case: Case) -> list[Item]:
        """Return the result of `load` for `case`, or for each of its frames if it is a single-channel time series."""
        try:
            return [self.load(case.to_item())]
        except TimeSeriesError:
            if self.settings.plan.in_channels > 1 or case.extra_channels:
                raise
        frames = split_frames(read_image(case.image, "series"))
        return [
            self.load({"image": frame, "source": f"{case.image}, frame {index}"}) for index, frame in enumerate(frames)
        ]

    def preprocess(self, item: Item, source: object) -> Item:
        """Apply the other transforms to `item` in place, which frees the decoded image. Errors name `source`.

        A scan that the plan cannot apply to raises `InputError` before it is resampled.
        """
        assert self.preprocessing is not None
        if error := self._find_scan_error(item):
            raise InputError(f"{source}: {error}")
        item.update(apply_transform(self.preprocessing, item, start=1))
        return check_planned_geometry(item, source)

    def infer(
        self, image: Tensor, geometry: ResamplingGeometry | None = None, with_probabilities: bool = False
    ) -> Item:
        """Return the post-processed outputs for a preprocessed `image`, resampled back along `geometry` if given.

        The mask is under "pred". `with_probabilities` adds "probabilities", of shape (classes, *size).
        """
        image = image.to(self.settings.device)
        item: Item = {"image": image, "grid": geometry or ResamplingGeometry.create_identity(image.shape[1:])}
        item["with_probabilities"] = with_probabilities
        if self.settings.largest_component == "auto":
            item["connected_structures"] = self.connected_structures
        meter = ConfidenceMeter()
        measure = meter.update if self.estimates_quality else nn.Identity()
        with eval_mode(self.network.to(self.settings.device)):
            if isinstance(self.inferer, WindowInferer):
                item["pred"] = map(measure, self.inferer.iterate_slabs(image, self.network))
            else:
                item["pred"] = measure(self.inferer(image[None], self.network)[0])
            item = apply_transform(self.postprocessing, item)
        if self.estimates_quality:
            item["confidence"] = meter.compute_confidence()
        if with_probabilities and "probabilities" not in item:
            raise InputError("probabilities: the config's postprocessing needs semiseg.ToLabelValuesd to return them.")
        return {key: value for key, value in item.items() if key not in ("image", "background", "with_probabilities")}

    def review_mask(self, mask: np.ndarray, item: Item, name: object = None) -> MaskReview:
        """Review `mask`, and log the result if it has a `name`. `item` has the outputs of `preprocess` and `infer`."""
        plan, model, foreground = self.settings.plan, self.settings.model, mask[mask != 0]
        class_voxels = [int(np.count_nonzero(foreground == value)) for value in plan.label_values[1:]]
        removed = item.get("removed_components", [])
        if name and sum(removed) > MIN_LOGGED_FRACTION * len(foreground):
            logger.info("%s: removed %d component(s) with %d voxel(s) in all.", name, len(removed), sum(removed))
        provenance, spacing_mm = model.provenance if model else None, self._get_spacing(item)
        warnings = find_mask_warnings(class_voxels, sum(removed), spacing_mm, plan, provenance)
        if warnings and name:
            logger.warning("Warning: %s: %s. Review it.", name, "; ".join(warnings))
        if not self.estimates_quality:
            return MaskReview(class_voxels, removed, warnings, {})
        ranges, label_count = (provenance.ranges, len(provenance.learnt_from)) if provenance else (TrainingRanges(), 0)
        volumes = compare_volumes(class_voxels, spacing_mm, ranges, label_count)
        class_quality = estimate_class_quality(item["confidence"].tolist(), class_voxels, volumes)
        return MaskReview(class_voxels, removed, warnings, class_quality)

    def _get_spacing(self, item: Item) -> tuple[float, ...] | None:
        return get_effective_geometry(self.settings.plan, item["affine"], item["spacing_mm"])[1]

    def _find_scan_error(self, item: Item) -> str | None:
        if self.settings.model is None:
            return None
        plan, provenance = self.settings.plan, self.settings.model.provenance
        image, spacing_mm = item["image"].as_tensor().numpy(), self._get_spacing(item)
        if spacing_mm and (error := find_geometry_error(image.shape[1:], spacing_mm, plan, provenance.ranges)):
            return error
        # Custom transforms may rescale the values before the plan applies.
        return None if provenance.custom_preprocessing else find_intensity_error(image, plan, provenance.ranges)
