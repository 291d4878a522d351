"""Stores geometry, class names and training ranges in the shipped weights. Their tensors do not change.

The weights were trained on HDF5 files, which have no geometry. docs/reference/published-data.md has the evidence for
each value. Run `python -m benchmarks.accuracy.annotation DATA` after replacing the weights, then `make bundles`.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import fire

from common.datasets.index import index_dataset
from common.datasets.loading import LoadedCase, compute_fingerprint, load_case
from common.datasets.published.originals import LA_SPACING_MM
from common.datasets.ranges import compute_training_ranges
from common.datasets.splitting import SplitOptions, split_cases
from common.runtime.serialization import Weights
from common.schemas.plan import Plan
from common.schemas.provenance import Provenance
from semiseg.bundle.rendering import get_bundle_values

BUNDLES = Path(__file__).parents[2] / "bundles"
# ACDC's HDF5 files have the same scans as its original files, whose headers have the spacing.
DATASET_DIRECTORIES = {"admt_acdc": ("ACDC", "ACDC_original"), "mcf_la": ("LA",)}
GEOMETRY = {
    # The median of the training scans. LPI also gives an oblique short-axis stack the handedness of ACDC's slices.
    "admt_acdc": {"spacing": (1.52, 1.52), "orientation": "LPI"},
    "mcf_la": {"spacing": (LA_SPACING_MM,) * 3, "orientation": "LPS"},
}


def annotate_weights(data: str) -> None:
    """Rewrite `bundles/<name>/models/model.pt` for each bundle that ships weights.

    Args:
        data: The directory that holds LA, ACDC and ACDC_original.
    """
    for name, directories in DATASET_DIRECTORIES.items():
        path = BUNDLES / name / "models" / "model.pt"
        weights = Weights.load(path)
        values = GEOMETRY[name] | {
            "ignore_identity_affine": True,
            "class_names": get_bundle_values(name)["classes"][1:],
        }
        plan = Plan.validate_values(weights.plan.model_dump() | values)
        roots = [Path(data, directory).expanduser() for directory in directories]
        cases = (case for root in roots for case in load_training_cases(root, weights.provenance))
        update = {"recipe": "fast", "ranges": compute_training_ranges(cases, plan)}
        replace(weights, plan=plan, provenance=weights.provenance.model_copy(update=update)).save(path)


def load_training_cases(root: Path, provenance: Provenance) -> Iterator[LoadedCase]:
    """Yield the training cases in `root`. A case has its label only if `provenance` says that the label was used."""
    split = split_cases(index_dataset(root), SplitOptions())
    for case in split.labeled + split.unlabeled:
        loaded = load_case(case)
        fingerprint = compute_fingerprint(loaded.image)
        if fingerprint not in provenance.learnt_from + provenance.seen_unlabeled:
            raise ValueError(f"{case.image}: is not a training scan of these weights")
        loaded = replace(loaded, spacing_mm=(LA_SPACING_MM,) * 3) if root.name == "LA" else loaded
        yield loaded if fingerprint in provenance.learnt_from else replace(loaded, label=None)


if __name__ == "__main__":
    fire.Fire(annotate_weights)
