"""A planned bundle keeps every lesion, although each training label has only one."""

import numpy as np
import pytest

import semiseg
from tests.support import have_same_weights, load_stored, read_nifti, write_nifti

SETTINGS = {"width": 4, "device": "cpu", "precision": "float32"}


def write_lesions(root, name, centres, has_label=True):
    positions = np.moveaxis(np.indices((32, 32)), 0, -1)
    label = np.any([np.linalg.norm(positions - centre, axis=-1) < 4 for centre in centres], axis=0).astype(np.uint8)
    image = np.random.default_rng(list(name.encode())).normal(100 * label, 15).astype(np.float32)
    write_nifti(root / "images" / f"{name}.nii.gz", image)
    if has_label:
        write_nifti(root / "labels" / f"{name}.nii.gz", label)
    return label


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unlabeled_count", "centres"), [(0, [(6, 6), (25, 25), (6, 22)]), (24, [(16, 7), (16, 24)])], ids=["three", "two"]
)
def test_the_default_keeps_several_components_and_resumes_exactly(tmp_path, unlabeled_count, centres):
    data, random = tmp_path / "data", np.random.default_rng(0)
    for index in range(3 + unlabeled_count):
        write_lesions(data, f"case{index}", [random.integers(6, 26, 2)], has_label=index < 3)
    label, bundle = write_lesions(tmp_path / "new", "several", centres), semiseg.new(tmp_path / "bundle", data)
    settings = SETTINGS | {"dataset_dir": data, "max_iterations": 150}
    run = semiseg.train(bundle, **settings)
    structures = load_stored(run / "model.pt")["provenance"]["connected_structures"]
    assert [structure["label_values"] for structure in structures] == [[1]] * bool(unlabeled_count)
    mask = read_nifti(semiseg.predict(bundle, dataset_dir=tmp_path / "new" / "images") / "several.nii.gz").squeeze()
    assert all(mask[centre] == 1 for centre in centres)
    assert 2 * (mask * label).sum() / (mask.sum() + label.sum()) > 0.85

    if unlabeled_count:
        semiseg.train(bundle, output_dir=tmp_path / "resumed", pause_at=145, **settings)
        resumed = semiseg.train(bundle, output_dir=tmp_path / "resumed", **settings)
        assert have_same_weights(run, resumed)
        assert load_stored(resumed / "model.pt")["provenance"]["connected_structures"] == structures
