"""The classes that annotators see. Over HTTP they are the values 1 to N, under the names in the bundle's metadata."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from common.base.errors import InputError
from common.datasets.discovery.datalists import read_json
from common.io.labels import encode_label
from common.schemas.bundle_paths import METADATA
from common.schemas.label_map import LabelMap
from common.schemas.plan import Plan


def read_class_names(bundle: Path) -> tuple[str, ...]:
    """Read the foreground class names from the metadata of `bundle`."""
    if not (bundle / METADATA).is_file():
        raise InputError(f"There is no {bundle / METADATA}, so {bundle} is not a bundle directory.")
    try:
        names = read_json(bundle / METADATA)["network_data_format"]["outputs"]["pred"]["channel_def"]
        return tuple(names[str(index)].strip() for index in range(1, len(names)))
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{bundle / METADATA}: the output pred needs a channel_def that names each class.") from error


def require_same_classes(plan: Plan, bundle: Path) -> None:
    """Raise `InputError` unless `plan` has the classes in the metadata of `bundle`."""
    names = read_class_names(bundle)
    if plan.num_classes != len(names) + 1 or plan.class_names not in (None, names):
        raise InputError(
            f"weights: they are for the classes {list(plan.class_names or plan.label_values[1:])}, "
            f"but {bundle / METADATA} has {list(names)}."
        )


def convert_label_to_classes(
    label: np.ndarray, segments: Mapping[int, str], names: Sequence[str], source: object
) -> np.ndarray:
    """Map the `segments` of `label` to the indices 1 to N of `names`. Errors name `source`.

    Without `segments`, the label must already hold those indices.
    """
    return encode_label(label, segments, LabelMap(tuple(range(len(names) + 1)), tuple(names)), source)
