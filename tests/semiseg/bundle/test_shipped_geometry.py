"""The shipped weights follow a header, and take a scan without one as stored."""

import itertools

import nibabel
import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

import semiseg
from benchmarks.accuracy.geometry import AXIS_ORDERS, double_spacing, reorient_image, set_short_axis_affine
from common.datasets.synthetic import make_phantom
from common.io.geometry import ResamplingGeometry, get_effective_geometry
from common.runtime.serialization import Weights
from common.schemas.plan import Plan
from semiseg.bundle.shipped import describe_shipped_weights, find_weights, read_manifest
from tests.support import read_nifti, write_nifti
from tests.synthetic_datasets import write_h5

SPACINGS = {"admt_acdc": (1.52, 1.52, 10), "mcf_la": (0.625, 0.625, 0.625)}
LPS_IDENTITY = np.diag([-1.0, -1.0, 1.0, 1.0])
ALL_AXIS_ORDERS = [codes for axes in itertools.permutations(["LR", "PA", "IS"]) for codes in itertools.product(*axes)]


def create_lps_image(name, array):
    return nibabel.Nifti1Image(array, LPS_IDENTITY @ np.diag([*SPACINGS[name], 1]))


def create_atrium():
    """Return a bright ellipsoid between two vessels, which mcf_la segments."""
    x, y, z = np.ogrid[:88, :104, :88]
    is_blood = ((x - 42) / 38) ** 2 + ((y - 56) / 22) ** 2 + ((z - 44) / 22) ** 2 < 1
    is_blood |= (np.hypot(x - 66, y - 98) < 15) | (np.hypot(x - 40, y - 8) < 22)
    return np.float32(is_blood + gaussian_filter(np.random.default_rng(0).normal(size=is_blood.shape), 1))


def get_plan(name):
    return Plan.validate_values(read_manifest()[name]["plan"])


def create_geometry(plan, size, affine, spacing_mm):
    source = get_effective_geometry(plan, affine, spacing_mm)
    by_slices = plan.spatial_dims == 2
    return ResamplingGeometry.create_for_plan(size, *source, plan.orientation, plan.spacing, by_slices, plan.coarsening)


def compute_dice(first, second):
    return 2 * np.count_nonzero((first == second) & (first > 0)) / (np.count_nonzero(first) + np.count_nonzero(second))


@pytest.mark.parametrize("name", SPACINGS)
def test_all_48_axis_orders_give_the_network_the_training_layout(name):
    array = np.arange(120, dtype=np.float32).reshape(6, 5, 4)
    image = create_lps_image(name, array)
    images = [reorient_image(image, codes) for codes in ALL_AXIS_ORDERS]
    if name == "admt_acdc":
        images += [reorient_image(set_short_axis_affine(image), codes) for codes in ALL_AXIS_ORDERS]
    for stored in images:
        geometry = create_geometry(get_plan(name), stored.shape, stored.affine, stored.header.get_zooms())
        actual = geometry.reorient_array(np.asarray(stored.dataobj))
        # The order of the slices has no effect on a 2D network.
        assert np.array_equal(np.sort(actual) if name == "admt_acdc" else actual, array), stored.affine


@pytest.mark.parametrize("direction", [np.eye(4), LPS_IDENTITY])
def test_an_identity_affine_is_ignored_only_with_a_zero_origin_and_only_if_the_plan_says_so(direction):
    plan, spacing_mm = get_plan("mcf_la"), (1.0, 1.0, 1.0)
    translated = nibabel.affines.from_matvec(direction[:3, :3], [80, 60, -40])
    user_plan = plan.model_copy(update={"ignore_identity_affine": False})
    assert create_geometry(plan, (100,) * 3, direction, spacing_mm).size == (53,) * 3  # 100 / 1.885
    assert create_geometry(plan, (100,) * 3, translated, spacing_mm).size == (85,) * 3  # 100 / 0.625 / 1.885
    assert create_geometry(user_plan, (100,) * 3, direction, spacing_mm).size == (85,) * 3


@pytest.mark.parametrize(("name", "axis_orders"), [("admt_acdc", AXIS_ORDERS[:3]), ("mcf_la", AXIS_ORDERS[-1:])])
def test_prediction_gives_the_as_stored_mask_for_any_correct_header(tmp_path, name, axis_orders):
    array = create_atrium() if name == "mcf_la" else make_phantom(0, (72, 64, 2), 1, 2)[0][0]
    image, scans = create_lps_image(name, array), tmp_path / "scans"
    write_nifti(scans / "identity.nii", array)
    write_h5(scans / "stored.h5", array, None)
    for codes in axis_orders:
        nibabel.save(reorient_image(image, codes), scans / f"{codes}.nii")
    if name == "mcf_la":
        nibabel.save(double_spacing(image), scans / "coarse.nii")
    bundle = semiseg.copy_bundle(name, tmp_path / name)
    masks = semiseg.predict(bundle, dataset_dir=scans, device="cpu", precision="float32")

    expected = read_nifti(masks / "stored.nii.gz")
    assert 0.01 < np.mean(expected > 0) < 0.5
    assert np.array_equal(read_nifti(masks / "identity.nii.gz"), expected)
    for codes in axis_orders:
        mask = reorient_image(nibabel.load(masks / f"{codes}.nii.gz"), "LPS")
        assert compute_dice(np.asarray(mask.dataobj), expected) > 0.999, codes
    if name == "mcf_la":
        assert compute_dice(read_nifti(masks / "coarse.nii.gz"), expected[::2, ::2, ::2]) > 0.9


@pytest.mark.parametrize("name", SPACINGS)
def test_a_format_1_copy_loads_and_is_recognised_as_shipped(tmp_path, name):
    stored = torch.load(find_weights(name), weights_only=True)
    del stored["plan"]["ignore_identity_affine"], stored["provenance"]["recipe"], stored["provenance"]["ranges"]
    stored["plan"] |= dict.fromkeys(["spacing", "orientation", "class_names"])
    torch.save(stored | {"format_version": 1}, tmp_path / "model.pt")
    digest = Weights.load(tmp_path / "model.pt").compute_digest()
    assert digest[:12] == {"admt_acdc": "84593b61da1b", "mcf_la": "f91ffa0db59b"}[name]
    assert name in describe_shipped_weights(digest)[0]
