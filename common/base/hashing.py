"""SHA-256 digests of files and values."""

import hashlib
import json
from pathlib import Path


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_value_digest(value: object) -> str:
    """Return the digest of the JSON encoding of `value`."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
