"""Tests of `quality.csv` and `review.html`."""

import base64
import csv
import html
import io
import re

import numpy as np
import pytest
from PIL import Image

import semiseg
from common.base.output_directory import OutputDirectory
from common.datasets.synthetic import make_phantom
from common.inference.predictor import MaskReview
from common.reports.overlays import Overlay, Plane
from common.reports.review import ReviewEntry, update_review
from common.runtime.serialization import Weights
from tests.support import TINY_SETTINGS, read_nifti, write_nifti, write_scans

SIZE = (14, 12, 10)
MARKUP_NAME = '=a"><article data-case="x" &'


def read_quality(directory):
    return list(csv.DictReader((directory / "quality.csv").read_text(encoding="utf-8").splitlines()))


def read_page_cases(directory):
    page = (directory / "review.html").read_text(encoding="utf-8")
    return [html.unescape(name) for name in re.findall("<h3>([^<]*)", page)]


def decode_first_plane(page):
    content = base64.b64decode(re.search(r'image/jpeg;base64,([^"]*)', page)[1])
    return np.array(Image.open(io.BytesIO(content)).convert("L"), float)


@pytest.fixture
def predict(bundle, weights_3d, tmp_path):
    def predict_scans(scans):
        return semiseg.predict(bundle, weights=weights_3d, dataset_dir=scans, output_dir=tmp_path / "masks")

    return predict_scans


def test_a_wrong_mask_comes_first_in_the_table_and_on_the_page(predict, tmp_path):
    (image,), label = make_phantom(20, SIZE, 1, 2)
    noise = np.random.default_rng(0).normal(0, 3 * image.std(), SIZE)
    for name, array in {"clean": image, "noisy": image + noise}.items():
        write_nifti(tmp_path / f"scans/{name}.nii", array)
    masks = predict(tmp_path / "scans")
    clean, noisy = (read_nifti(masks / f"{name}.nii.gz") > 0 for name in ("clean", "noisy"))
    assert (noisy & label).sum() / (noisy | label).sum() < (clean & label).sum() / (clean | label).sum()
    first, second = read_quality(masks)
    assert list(first) == ["case", "quality", "warnings", "removed_components", "removed_voxels"]
    assert [first["case"], second["case"]] == read_page_cases(masks) == ["noisy", "clean"]
    assert 0 <= float(first["quality"]) < float(second["quality"]) <= 1


def test_a_later_prediction_keeps_other_cases_and_never_replaces_an_edited_page(predict, tmp_path):
    for seed, name in enumerate((MARKUP_NAME, "b", "c")):
        write_nifti(tmp_path / f"scans/{name}.nii", make_phantom(seed, SIZE, 1, 2)[0][0])
    for name in (MARKUP_NAME, "b", "c", "b"):
        masks = predict(tmp_path / f"scans/{name}.nii")
    assert sorted(read_page_cases(masks)) == [MARKUP_NAME, "b", "c"]
    assert read_page_cases(masks) == [row["case"].lstrip("'") for row in read_quality(masks)]
    page = (masks / "review.html").read_text(encoding="utf-8")
    assert page.count("<article") == 3
    assert not re.search(r'(src|href)="(?!data:)', page)
    (masks / "review.html").write_text("my notes")
    with pytest.raises(semiseg.InputError, match=r"review\.html .* has changed"):
        predict(tmp_path / "scans")
    assert (masks / "review.html").read_text() == "my notes"


def test_a_long_page_lists_every_case_and_draws_the_worst_and_a_sample(weights_3d, tmp_path):
    plan = Weights.load(weights_3d).plan
    planes = (Plane("Axial", "data:,", 8, 8),) * 3
    entries = [
        ReviewEntry(Overlay(f"case{index}", planes), MaskReview([1], [], [f"warning {index}."], {0: index / 600}), None)
        for index in range(600)
    ]

    def list_drawn_ranks(path, *batches):
        for batch in batches:
            update_review(OutputDirectory(path), batch, plan)
        page = (path / "review.html").read_text(encoding="utf-8")
        elements = page.split("<article")[1:]
        assert f"only {page.count('<img') // 3} masks are drawn" in page
        assert read_page_cases(path) == [f"case{index}" for index in range(600)]
        assert all(f"warning {rank}." in element for rank, element in enumerate(elements))
        return [rank for rank, element in enumerate(elements) if "<img" in element]

    drawn = list_drawn_ranks(tmp_path / "one_run", entries)
    assert drawn[:200] == list(range(200))
    assert 205 < len(drawn) < 240
    assert drawn[-1] > 500
    assert list_drawn_ranks(tmp_path / "two_runs", entries[1::2], entries[::2]) == drawn


def test_both_pages_of_a_2d_model_show_the_right_anterior_corner_at_the_top_left(bundle, tmp_path):
    affine = np.diag([-1.0, -1, 4, 1])  # Index 0 is right and anterior.
    data = write_scans(tmp_path / "data", labeled=4, total=4, size=(16, 16, 3), affine=affine, values=(0, 1))
    for path in (data / "images").iterdir():
        image = read_nifti(path)
        write_nifti(path, image + 50 * np.ptp(image) * np.exp(-np.indices(image.shape)[:2].sum(axis=0) / 16), affine)
    settings = {"orientation": "RAS", "split": "patients", "test_cases": ["case3"], "max_iterations": 1}
    run = semiseg.train(bundle, dataset_dir=data, **TINY_SETTINGS | settings)
    masks = semiseg.predict(bundle, dataset_dir=data / "images/case3.nii.gz")
    for path in (run / "report.html", masks / "review.html"):
        page = path.read_text(encoding="utf-8")
        assert re.findall(r'class="(left|top)">(\w+)<', page)[:2] == [("left", "R"), ("top", "A")]
        plane = decode_first_plane(page)
        assert np.median(plane[:40]) > np.median(plane[-40:]) + 30
        assert np.median(plane[:, :40]) > np.median(plane[:, -40:]) + 30
