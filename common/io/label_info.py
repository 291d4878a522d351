"""The segment names that MONAI Label stores for a submitted label, whose values follow the annotator's segment list."""

import json
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from common.base.errors import InputError

DATASTORE_FILENAME = "datastore_v2.json"
READ_ATTEMPTS = 3


def parse_segment_names(label_info: Any, source: object) -> dict[int, str]:
    """Return the names in `label_info` by label value. Errors name `source`.

    Slicer numbers the exported segments from 1, whereas `idx` also counts those that it skips.
    """
    try:
        return {value: segment["name"].strip() for value, segment in enumerate(label_info or (), start=1)}
    except (TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{source}: its label_info should list the segments, each with a name") from error


def read_segment_names(label: Path) -> dict[int, str]:
    """Return the segment names that were submitted with `label` to a studies directory, by label value."""
    return parse_segment_names((read_label_record(label) or {}).get("label_info"), label)


def read_label_record(label: Path) -> dict[str, Any] | None:
    """Return MONAI Label's record of `label`, if it is a file in labels/final."""
    directory = label.absolute().parent
    datastore = directory.parent.parent / DATASTORE_FILENAME
    if directory.parts[-2:] != ("labels", "final") or not datastore.exists():
        return None
    status = datastore.stat()
    return _read_records(datastore, status.st_mtime_ns, status.st_size).get(label.name)


@lru_cache(maxsize=1)
def _read_records(datastore: Path, *file_signature: int) -> dict[str, dict[str, Any]]:
    """Return the label records in `datastore` by file name. `file_signature` only invalidates the cache."""
    for _ in range(READ_ATTEMPTS):
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            studies = json.loads(datastore.read_bytes())["objects"]
            labels = {name: study["labels"].get("final") for name, study in studies.items()}
            return {name + label["ext"]: label["info"] for name, label in labels.items() if label}
        time.sleep(0.2)  # A running server rewrites the file in place.
    raise InputError(f"{datastore} is corrupt, so it is unknown which segment of a label is which class")
