"""Bundles and inference-only packs in MONAI Label's stock app, on loopback."""

import numpy as np
import pytest
import torch

import semiseg
from tests.label_servers import predict_with_inference_yaml, start_stock_app, wait_until
from tests.studies import (
    CLASSES,
    REORDERED_SEGMENTS,
    THICK_SPACING,
    THIN_SPACING,
    compute_minimum_dice,
    read_aligned_mask,
    write_label,
    write_reoriented_study,
    write_studies,
)
from tests.support import ROOT, copy_bundle, load_stored, write_nifti
from tests.threshold_models import IMAGE, OBLIQUE, PLAN_2D, install_threshold_model, pack_bundle

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("spacing", [THIN_SPACING, THICK_SPACING], ids=["3D, unplanned", "2D, custom label values"])
def test_the_stock_app(tmp_path, spacing):
    values = (0, 1, 2) if spacing == THIN_SPACING else (0, 3, 7)
    studies = write_studies(tmp_path / "studies", 7, 0 if spacing == THIN_SPACING else 1, spacing, values)
    scan, bundle = studies / "reoriented.nii.gz", tmp_path / "bundle"
    truth, weights = write_reoriented_study(scan, 50, spacing), bundle / "models" / "model.pt"
    semiseg.new(bundle, studies, classes=CLASSES)

    with start_stock_app(tmp_path, bundle, studies) as slicer:
        assert "Status: 500" in slicer.get_error_message(slicer.segment_image, "reoriented")
        for index in range(1, 5):
            slicer.submit(
                index, spacing, [segment | {"name": segment["name"].lower()} for segment in REORDERED_SEGMENTS]
            )
        slicer.train(15)
        assert (
            "4 labelled, 4 unlabelled, 0" if spacing == THIN_SPACING else "4 labelled, 3 unlabelled, 1"
        ) in slicer.log

    # The app looks for a bundle's first weights only as it starts.
    with start_stock_app(tmp_path, bundle, studies) as slicer:
        mask = read_aligned_mask(slicer.segment_image("reoriented")[0], scan)
        assert np.array_equal(np.uint8(values)[mask], predict_with_inference_yaml(bundle, scan))
        assert compute_minimum_dice(mask, truth) > 0.5
        slicer.train(1)
        assert f"from {tmp_path}/monaibundle/model/custom/models/model.pt" in slicer.log
        slicer.segment_image("reoriented")

        valid = load_stored(weights)
        wrong_keys = valid | {"model": {f"x{name}": value for name, value in valid["model"].items()}}
        other_plan = valid | {"plan": valid["plan"] | {"normalization": "minmax"}}
        for invalid, reason in ((wrong_keys, "do not fit"), (other_plan, "another plan"), (valid["model"], "no plan")):
            torch.save(invalid, weights)
            assert "Status: 500" in slicer.get_error_message(slicer.segment_image, "reoriented")
            wait_until(lambda reason=reason: reason in slicer.log)
        weights.unlink()
        assert "Status: 500" in slicer.get_error_message(slicer.segment_image, "reoriented")


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "bundles").iterdir()))
def test_the_stock_app_runs_each_shipped_bundle_unchanged(tmp_path, name):
    """In this process, and from small weights, whose plan then applies."""
    from monailabel.datastore.local import LocalDatastore
    from monailabel.tasks.infer.bundle import BundleInferTask
    from monailabel.tasks.train.bundle import BundleTrainTask

    bundle = copy_bundle(tmp_path / name, name)
    trainer = BundleTrainTask(str(bundle), {})
    dims, classes = (2, (0, 3, 2)) if "acdc" in name else (3, (0, 1, 0))
    studies = write_studies(tmp_path / "studies", 3, 1, values=classes)
    tiny = {"patch_size": [16] * dims, "window_stride": [8] * dims, "width": 2, "levels": 2, "num_labeled": "all"}
    semiseg.train(bundle, dataset_dir=studies, split="patients", max_iterations=2, **tiny)

    predictor, datastore = BundleInferTask(str(bundle), {}), LocalDatastore(str(studies))
    segments = [{"name": label} for label in reversed(predictor.labels)]
    datastore.save_label(
        "s1", str(write_label(tmp_path / "x.nii.gz", 1, values=(0, 1, 0))), "final", {"label_info": segments}
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MONAI_LABEL_STUDIES", str(studies))
        trainer({"model": name, "max_epochs": 1}, datastore)
    provenance = load_stored(bundle / "models" / "model.pt")["provenance"]
    assert (provenance["iteration"], len(provenance["learnt_from"])) == (10, 2)
    scan = studies / "s2.nii.gz"
    mask, _ = predictor({"image": str(scan), "result_extension": ".nrrd"})
    assert np.array_equal(read_aligned_mask(mask, scan), predict_with_inference_yaml(bundle, scan))


def test_an_inference_only_pack_returns_the_class_indices_of_the_full_bundles_mask(tmp_path):
    bundle = semiseg.copy_bundle("mcf_pancreas", tmp_path / "bundle")
    install_threshold_model(bundle, (0.5, 1.8), "joint", normalization="zscore", **PLAN_2D)
    scan = write_nifti(tmp_path / "studies/oblique.nii.gz", IMAGE, OBLIQUE)
    with start_stock_app(tmp_path, pack_bundle(bundle), scan.parent) as slicer:
        mask = read_aligned_mask(slicer.segment_image("oblique")[0], scan)
    assert compute_minimum_dice(mask, np.searchsorted([0, 7, 300], predict_with_inference_yaml(bundle, scan))) > 0.97
