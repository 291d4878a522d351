"""The served model: the bundle's inference.yaml, instantiated once and again whenever its files change."""

from pathlib import Path
from threading import Lock

import numpy as np

from common.base.errors import InputError
from common.base.hashing import compute_value_digest
from common.inference.predictor import MaskReview
from common.schemas.bundle_paths import INFERENCE_CONFIG, INSTALLED_WEIGHTS, METADATA
from common.transforms.preprocessing import Item
from semiseg.label.classes import require_same_classes
from semiseg.label.studies import get_file_signature
from semiseg.predictor import load_pipeline


class Model:
    """The predictor of the inference.yaml in `bundle`, with `weights`."""

    def __init__(self, bundle: Path, weights: Path) -> None:
        self.predictor = load_pipeline(bundle, weights=weights)
        self.plan, model = self.predictor.settings.plan, self.predictor.settings.model
        assert model is not None
        require_same_classes(self.plan, bundle)
        config = (bundle / INFERENCE_CONFIG).read_bytes()
        self.digest = compute_value_digest([model.compute_digest(), self.plan, config])[:12]
        self._lock = Lock()  # Predictions and scoring come from different threads.

    def load_scan(self, scan: Path) -> Item:
        """Load and preprocess `scan`."""
        return self.predictor.preprocess(self.predictor.load({"image": scan}), scan)

    def segment_scan(self, item: Item, name: str | None = None) -> tuple[np.ndarray, MaskReview]:
        """Return the class indices of `item` from `load_scan`, and their review, which is logged if it has a `name`."""
        with self._lock:
            item |= self.predictor.infer(item.pop("image"), item["grid"])
        mask = item["pred"][0].cpu().numpy()
        return self.plan.label_map.to_indices(mask), self.predictor.review_mask(mask, item, name)


class ServedModel:
    """A cache of the model that is installed in `bundle`."""

    def __init__(self, bundle: Path) -> None:
        self.bundle = bundle
        self.weights_path = bundle / INSTALLED_WEIGHTS
        self._cached: tuple[list[int], Model] | None = None
        self._lock = Lock()

    def get_current(self) -> Model:
        """Return the model of the current files. Invalid files raise `InputError`, even if a model is cached."""
        if not self.weights_path.exists():
            raise InputError(f"Nothing is trained yet: there is no {self.weights_path}. Submit a label, then train.")
        with self._lock:
            signature = get_file_signature(self.weights_path, self.bundle / INFERENCE_CONFIG, self.bundle / METADATA)
            if self._cached is None or self._cached[0] != signature:
                self._cached = signature, Model(self.bundle, self.weights_path)
            return self._cached[1]
