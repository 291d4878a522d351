"""`make bundles`: bring a checkout's bundles up to date with the templates and the committed weights."""

import json
import subprocess
import tempfile
from pathlib import Path

from common.base.hashing import compute_file_digest
from common.runtime.serialization import Weights
from semiseg.bundle.rendering import get_bundle_values, write_bundle
from semiseg.bundle.shipped import MANIFEST

SCORES_PATH = Path("benchmarks", "accuracy", "shipped.json")


def write_manifest() -> None:
    """Describe the weights in git's index, with their scores. The working tree may hold a user's weights instead."""
    manifest, rows = {}, json.loads(SCORES_PATH.read_bytes())
    for path in subprocess.check_output(["git", "ls-files", "bundles/*/models/model.pt"], text=True).split():
        with tempfile.TemporaryDirectory() as directory:
            committed = Path(directory, "model.pt")
            committed.write_bytes(subprocess.check_output(["git", "cat-file", "blob", f":{path}"]))
            name, weights = path.split("/")[1], Weights.load(committed)
            # The row that evaluate.yaml reproduces without overrides, on a CPU with bfloat16 instructions.
            conditions = {"bundle": name, "protocol": weights.provenance.protocol, "precision": "bfloat16"}
            manifest[name] = {
                "file_sha256": compute_file_digest(committed),
                "digest": weights.compute_digest(),
                "plan": weights.plan.model_dump(mode="json"),
                **weights.provenance.model_dump(include={"iteration", "largest_component"}),
                "scores": next((row["mean"] for row in rows if row == conditions | {"mean": row["mean"]}), None),
            }
    MANIFEST.write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    write_manifest()
    for bundle in Path("bundles").iterdir():
        write_bundle(bundle, get_bundle_values(bundle.name))
