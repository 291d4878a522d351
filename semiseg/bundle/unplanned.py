"""The unplanned bundle, which has class names but gets its plan only once there are labels."""

import json
from collections.abc import Sequence
from pathlib import Path

from common.base.errors import InputError
from common.base.escaping import escape_config_value
from common.schemas.bundle_paths import EVALUATE_CONFIG, INFERENCE_CONFIG, LOGGING_CONFIG, METADATA, TRAIN_CONFIG
from common.schemas.label_map import IGNORE_INDEX
from semiseg.bundle.rendering import TEMPLATE_DIRECTORY, write_new_bundle

# Slicer omits segments with these names from a label.
RESERVED_NAMES = {"background", "foreground_scribbles", "background_scribbles"}


def write_unplanned_bundle(directory: Path, method: str, names: Sequence[str]) -> None:
    """Write stub configs to `directory`, for the registered `method` and the foreground class `names`."""
    if not names:
        raise InputError("Give a dataset_dir with labels to plan for, or classes to start labelling without any.")
    if len({name.casefold() for name in names} - RESERVED_NAMES) < len(names) or len(names) >= IGNORE_INDEX:
        raise InputError(
            f"classes: expected fewer than {IGNORE_INDEX} distinct names, none of {sorted(RESERVED_NAMES)}, "
            f"got {list(names)}"
        )
    classes = dict(enumerate(map(escape_config_value, ["background", *names])))
    metadata = {
        "description": "Not planned or trained yet",
        "network_data_format": {"outputs": {"pred": {"channel_def": classes}}},
    }
    stubs = TEMPLATE_DIRECTORY / "unplanned"
    prediction_config = (stubs / "inference.yaml").read_bytes()
    files: dict[str, str | bytes] = {
        METADATA: json.dumps(metadata, indent=2) + "\n",
        TRAIN_CONFIG: (stubs / "train.yaml").read_text(encoding="utf-8").replace("METHOD", method),
        LOGGING_CONFIG: (TEMPLATE_DIRECTORY / "bundle" / LOGGING_CONFIG).read_bytes(),
        INFERENCE_CONFIG: prediction_config,
        EVALUATE_CONFIG: prediction_config,
    }
    write_new_bundle(directory, files)
