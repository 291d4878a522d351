"""A trained model as a Python object, for images in memory."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import yaml
from monai.bundle import ConfigParser
from numpy.typing import ArrayLike

from common.base.errors import InputError, unwrap_monai_errors
from common.inference import predictor as inference
from common.inference.in_memory import convert_scan
from common.inference.sliding_window import FrozenNetwork
from common.schemas.bundle_paths import INFERENCE_CONFIG
from semiseg.bundle.rendering import create_template_environment
from semiseg.config.resolution import convert_path_settings

type PathArgument = str | PathLike[str]


class Predictor:
    """A model that is loaded once, and segments images in memory as `semiseg.predict` segments their files.

    Args:
        bundle_or_weights: A bundle's directory, the `output_dir` of `semiseg segment`, a `model.pt`, or a list of
            `model.pt` files, which is an ensemble.
        **settings: Settings of `inference.yaml`, such as `device`, `protocol` or, with a bundle, `weights`.

    Attributes:
        label_values: The label value of each class, starting with 0 for the background.
        class_names: The name of each foreground class, or None if the classes have no names.
    """

    def __init__(self, bundle_or_weights: PathArgument | Sequence[PathArgument], **settings: object) -> None:
        pipeline = load_pipeline(bundle_or_weights, **settings)
        network = FrozenNetwork(pipeline.network, pipeline.settings.device)
        self._pipeline = replace(pipeline, network=network, estimates_quality=False)
        self.label_values = self._pipeline.settings.plan.label_values
        self.class_names = self._pipeline.settings.plan.class_names

    def predict[AnyImage](self, image: AnyImage, affine: ArrayLike | None = None) -> AnyImage:
        """Return the mask of `image` in label values, with its type, size and geometry.

        Args:
            image: A nibabel image, a SimpleITK image, a `MetaTensor`, or an array with its spatial axes first.
            affine: For an array, the 4×4 transform from its indices to RAS+ coordinates in millimetres.
        """
        return self._predict_output(image, affine, "pred")

    def predict_probabilities[AnyImage](self, image: AnyImage, affine: ArrayLike | None = None) -> AnyImage:
        """Return the probability of each of `label_values` at each voxel of `image`, with its type and geometry.

        The classes are the first axis of a channel-first `MetaTensor`, the components of a SimpleITK image, and
        otherwise the last axis.

        Args:
            image: A nibabel image, a SimpleITK image, a `MetaTensor`, or an array with its spatial axes first.
            affine: For an array, the 4×4 transform from its indices to RAS+ coordinates in millimetres.
        """
        return self._predict_output(image, affine, "probabilities")

    def _predict_output(self, image: object, affine: ArrayLike | None, key: str) -> Any:
        scan = convert_scan(image, affine, self._pipeline.settings.plan.in_channels)
        items = (self._pipeline.predict_item(frame, key == "probabilities") for frame in scan.frames)
        return scan.convert_outputs([item[key].cpu().numpy() for item in items])


def load_pipeline(source: PathArgument | Sequence[PathArgument], **settings: object) -> inference.Predictor:
    """Instantiate the inference config of the bundle `source`, or the standard one with the weights `source`."""
    parser, bundle = ConfigParser(), Path(source).expanduser() if isinstance(source, str | PathLike) else None
    if bundle and bundle.is_dir():
        bundle = bundle / "bundle" if (bundle / "bundle" / INFERENCE_CONFIG).is_file() else bundle
        if not (bundle / INFERENCE_CONFIG).is_file():
            raise InputError(f"{bundle} is not a bundle, because it has no {INFERENCE_CONFIG}. Name its model.pt.")
        parser.read_config(bundle / INFERENCE_CONFIG)
        settings = {"bundle_root": bundle} | settings
        if str(bundle.absolute()) not in sys.path:  # As MONAI's command does, for the bundle's own modules.
            sys.path.append(str(bundle.absolute()))
    elif "weights" in settings:
        raise InputError(f"weights: can be given only with a bundle, but {source} is not a directory.")
    else:
        template = create_template_environment().get_template(f"bundle/{INFERENCE_CONFIG}")
        parser.read_config(yaml.safe_load(template.render(plan={"networks": ()}, data={})))
        settings = {"weights": source} | settings
    parser.update(convert_path_settings(settings))
    with unwrap_monai_errors():
        parser.get_parsed_content("settings")  # First, because a bundle without a plan has nothing else.
        evaluator, preprocessing = map(parser.get_parsed_content, ("evaluator", "preprocessing"))
    return replace(evaluator.predictor, preprocessing=preprocessing)
