"""Prediction in MONAI Label's stock app, which runs a bundle's transforms but not its evaluator."""

from collections.abc import Hashable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform
from monai.utils import convert_to_tensor, ensure_tuple

from common.base.errors import InputError
from common.runtime.serialization import Weights
from common.schemas.plan import Plan
from common.schemas.results import MODEL_FILENAME
from common.settings import Settings
from common.transforms.preprocessing import Item
from semiseg.label.classes import require_same_classes
from semiseg.label.studies import get_file_signature


class ForMonaiLabeld(MapTransform):
    """In the stock app, convert a mask to class indices and supply the scan's affine. Elsewhere, do nothing.

    The app reloads a changed weights file without its plan, so weights with another plan raise `InputError`.

    Args:
        keys: The keys of the masks.
        settings: The settings that the bundle was instantiated with.
    """

    def __init__(self, keys: KeysCollection, settings: Settings) -> None:
        super().__init__(keys)
        self.settings = settings

    def __call__(self, data: Mapping[Hashable, Any]) -> Item:
        item = dict(data)
        if "image_path" not in item:  # Only the app's requests have it.
            return item
        filename = ensure_tuple(item.get("model_filename") or MODEL_FILENAME)[0]
        self._check_weights(self.settings.bundle_root / "models" / filename)
        for key in self.key_iterator(item):
            mask = convert_to_tensor(self.settings.plan.label_map.to_indices(item[key].cpu().numpy()))
            item[key] = mask if mask.ndim == 4 else mask[..., None]
        # ITK, and so Slicer, assumes LPS for a scan without an orientation.
        default_affine = np.diag([*(item["spacing_mm"] or ()), 1.0, 1.0, 1.0, 1.0][:4]) * [-1, -1, 1, 1]
        affine = default_affine if item["affine"] is None else item["affine"]
        return item | {"image": MetaTensor(convert_to_tensor(item["image"]), meta={"original_affine": affine})}

    def _check_weights(self, weights: Path) -> None:
        plan, preprocessing = _read_requirements(weights, *get_file_signature(weights))
        require_same_classes(plan, self.settings.bundle_root)
        expected_plan = self.settings.plan.model_copy(update={"class_names": plan.class_names})
        if (plan, preprocessing) != (expected_plan, self.settings.custom_preprocessing):
            raise InputError(f"weights: {weights} has another plan than the server started with. Restart the server.")


@lru_cache
def _read_requirements(path: Path, *signature: int) -> tuple[Plan, str | None]:
    weights = Weights.load(path)
    return weights.plan, weights.provenance.custom_preprocessing
