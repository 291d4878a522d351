"""The three bundle commands as Python functions."""

import logging
from os import PathLike
from pathlib import Path

import yaml
from monai.bundle import ConfigWorkflow

from common.base.errors import InputError, unwrap_monai_errors
from common.schemas.bundle_paths import EVALUATE_CONFIG, INFERENCE_CONFIG, TRAIN_CONFIG
from semiseg.config.resolution import convert_path_settings


def train(bundle: str | PathLike[str], **settings: object) -> Path:
    """Train a bundle's model, or resume its training, and score it on the held-out cases.

    Args:
        bundle: The bundle's directory.
        **settings: Any setting or override of train.yaml, such as dataset_dir, max_minutes, fold or weights.

    Returns:
        The run directory.
    """
    return _run_config(Path(bundle, TRAIN_CONFIG), settings)


def evaluate(bundle: str | PathLike[str], **settings: object) -> Path:
    """Score a bundle's model on the test cases of a dataset.

    Args:
        bundle: The bundle's directory.
        **settings: Any setting or override of evaluate.yaml, such as dataset_dir, output_dir, fold or weights.

    Returns:
        The directory of the scores.
    """
    return _run_config(Path(bundle, EVALUATE_CONFIG), settings)


def predict(bundle: str | PathLike[str], **settings: object) -> Path:
    """Write a mask for a scan, or for each scan in a directory.

    Args:
        bundle: The bundle's directory.
        **settings: Any setting or override of inference.yaml, such as dataset_dir, output_dir or weights.

    Returns:
        The directory of the masks.
    """
    return _run_config(Path(bundle, INFERENCE_CONFIG), settings)


def _run_config(config_file: Path, settings: dict[str, object]) -> Path:
    if not config_file.is_file():
        raise InputError(f"bundle: {config_file.parents[1]} is not a bundle, because {config_file} does not exist.")
    if "config_file" in settings:
        raise InputError("config_file: is not a setting. To combine several configs, use python -m monai.bundle run.")
    logging.getLogger(ConfigWorkflow.__module__).setLevel(logging.WARNING)  # It logs the path of logging.conf.
    with unwrap_monai_errors():
        try:
            workflow = ConfigWorkflow(str(config_file), **convert_path_settings(settings))  # type: ignore[arg-type]
        except yaml.YAMLError as error:
            raise InputError(f"{config_file} is not valid YAML: {error}") from error
        workflow.initialize()
        return workflow.run()[-1]
