"""The served model, and the server's checks of its arguments and requests, without MONAI Label."""

import sys

import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser

import semiseg
from semiseg.label.masks import write_response_mask
from semiseg.label.model import ServedModel
from semiseg.label.origins import get_rejection_reason
from tests.studies import CLASSES, change_weights, read_aligned_mask, write_reoriented_study
from tests.support import load_stored, read_nifti


def test_a_response_mask_is_aligned_with_the_scan_and_has_the_mask_of_inference_yaml(bundle, tmp_path):
    scan, model = tmp_path / "reoriented.nii.gz", ServedModel(bundle).get_current()
    truth, item = write_reoriented_study(scan, 0), model.load_scan(scan)
    expected = read_nifti(semiseg.predict(bundle, dataset_dir=scan) / scan.name)
    assert np.array_equal(model.segment_scan(item)[0], expected)
    for suffix in (".nrrd", ".nii.gz"):
        response = write_response_mask(truth, scan, item["affine"], suffix)
        assert np.array_equal(read_aligned_mask(response, scan), truth)
        response.unlink()


def test_the_served_model_imports_the_bundles_own_modules(bundle, studies, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (bundle / "served_steps.py").write_text("def fill_mask(mask):\n    return 0 * mask + 2\n")
    with (bundle / "configs/inference.yaml").open("a") as config:
        config.write("imports: [$import served_steps]\n")
        config.write("postprocessing#transforms#1: {_target_: Lambdad, keys: pred, func: $served_steps.fill_mask}\n")
    model = ServedModel(bundle).get_current()
    assert (model.segment_scan(model.load_scan(studies.root / "s0.nii.gz"))[0] == 2).all()


def test_invalid_or_missing_weights_are_an_error_even_after_valid_ones(bundle):
    served, valid = ServedModel(bundle), load_stored(bundle / "models/model.pt")
    assert served.get_current() is served.get_current()
    for entries, reason in (
        ({"model": dict(list(valid["model"].items())[1:])}, "do not fit"),
        ({"plan": valid["plan"] | {"class_names": CLASSES[::-1]}}, "for the classes"),
    ):
        change_weights(bundle, **valid | entries)
        with pytest.raises(semiseg.InputError, match=reason):
            served.get_current()
        with pytest.raises(semiseg.InputError, match=reason):
            semiseg.serve(bundle, bundle / "docs")
    served.weights_path.unlink()
    with pytest.raises(semiseg.InputError, match="Nothing is trained yet"):
        served.get_current()


def test_the_stock_apps_prediction_is_numbered_from_1_and_rejected_under_another_plan(bundle):
    plan = load_stored(bundle / "models/model.pt")["plan"] | {"label_values": [0, 7, 3]}
    change_weights(bundle, plan=plan)
    parser = ConfigParser(ConfigParser.load_config_file(bundle / "configs/inference.yaml") | {"bundle_root": bundle})
    last = parser.get_parsed_content("postprocessing").transforms[-1]
    item = {"image": torch.ones(1, 1, 3), "pred": torch.tensor([[[3, 0, 7]]]), "affine": None, "spacing_mm": (2, 3)}
    assert last(item)["pred"] is item["pred"]
    result = last(item | {"image_path": "x"})
    assert result["pred"].tolist() == [[[[2], [0], [1]]]]
    assert np.array_equal(result["image"].meta["original_affine"], np.diag([-2, -3, 1, 1]))
    change_weights(bundle, plan=plan | {"normalization": "minmax"})
    with pytest.raises(semiseg.InputError, match="another plan"):
        last(item | {"image_path": "x"})


@pytest.mark.parametrize(
    ("headers", "is_rejected"),
    [
        *(({"host": host}, False) for host in ("127.0.0.1:8000", "localhost:9", "[::1]:8000", "Lab.example")),
        *(({"host": host}, True) for host in ("page.example", "localhost.page.example", "[", "")),
        ({"host": "localhost", "sec-fetch-site": "none"}, False),
        ({"host": "localhost", "sec-fetch-site": "cross-site"}, True),
        ({"host": "localhost", "origin": "null"}, True),
    ],
)
def test_requests_from_web_pages_are_rejected(headers, is_rejected):
    assert bool(get_rejection_reason(headers, "lab.example")) == is_rejected


def test_serve_reports_invalid_arguments_before_it_starts(bundle, studies, monkeypatch):
    monkeypatch.setitem(sys.modules, "monailabel", None)
    for arguments, reason in (
        ((studies.root, studies.root), "not a bundle"),
        ((bundle, studies.root / "missing"), "directly in it"),
        ((bundle, studies.root.parent), "directly in it"),
        ((bundle, studies.root, "127.0.0.1", "http"), "port"),
        ((bundle, studies.root), "make label"),
    ):
        with pytest.raises(semiseg.InputError, match=reason):
            semiseg.serve(*arguments)
