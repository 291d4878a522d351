"""The trained weights that come with semiseg. `setup.py` runs this file too, so it imports only the standard library.

They are committed as `bundles/<name>/models/model.pt`, where training also installs a user's weights.
So they are identified by the digests in a manifest, never by their path.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).parents[1]
MANIFEST = Path(__file__).with_name("shipped.json")


def read_manifest() -> dict[str, dict[str, Any]]:
    """Return the digests, plan and scores of the shipped weights, by bundle name."""
    return json.loads(MANIFEST.read_text(encoding="utf-8"))


def find_shipped_bundle(digest: str) -> str | None:
    """Return the name of the bundle whose shipped tensors have `digest`, or None."""
    return next((name for name, entry in read_manifest().items() if entry["digest"] == digest), None)


def describe_shipped_weights(digest: str) -> list[str]:
    """Return a notice if `digest` is that of shipped weights, which a user could mistake for a training result."""
    name = find_shipped_bundle(digest)
    return [f"These are the weights that ship with {name}. For a run of yours, give --weights."] if name else []


def find_weights(name: str) -> Path:
    """Find the weights of the bundle `name` in the package, or in the checkout, where training may rename them."""
    expected_digest = read_manifest()[name]["file_sha256"]
    for directory in (PACKAGE / "weights" / name, PACKAGE.parent / "bundles" / name / "models"):
        for path in directory.glob("model*.pt"):
            if hashlib.sha256(path.read_bytes()).hexdigest() == expected_digest:
                return path
    raise FileNotFoundError(
        f"The weights that ship with {name} are missing or damaged. Install semiseg again or, in a checkout, "
        f"move your weights elsewhere and run: git restore bundles/{name}/models/model.pt"
    )
