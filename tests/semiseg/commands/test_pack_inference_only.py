"""Tests of `semiseg pack --inference_only`."""

import ast
import sys
import zipfile

import monai.bundle
import nibabel
import numpy as np
import PIL.Image
import pytest
import torch

import semiseg
from common.networks.ensemble import ARCHITECTURES, Ensemble
from common.networks.standalone import Network
from common.schemas.plan import Plan
from semiseg import InputError
from tests.support import read_json, run_command, write_nifti
from tests.threshold_models import (
    IMAGE,
    OBLIQUE,
    PLAN_2D,
    PLAN_3D,
    SIZE,
    edit_configs,
    install_threshold_model,
    pack_bundle,
    save_weights,
)


@pytest.fixture(autouse=True)
def _restore_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def bundle(tmp_path):
    return semiseg.copy_bundle("mcf_pancreas", tmp_path / "bundle")


def assert_same_masks(bundle, scans, name, stock_name=None, min_dice=0.97):
    packed = pack_bundle(bundle)
    monai.bundle.run(config_file=str(packed / "configs/inference.json"), dataset_dir=str(scans))
    actual = nibabel.load(packed / f"predictions/{stock_name or name}_seg.nii.gz")
    expected = nibabel.load(semiseg.predict(bundle, dataset_dir=scans, precision="float32") / f"{name}.nii.gz")
    masks = actual.get_fdata().squeeze(), expected.get_fdata()
    for value in (7, 300):
        first, second = (mask == value for mask in masks)
        assert 2 * (first & second).sum() / (first.sum() + second.sum()) > min_dice
    return actual


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("affine", "thresholds", "fields"),
    [
        (OBLIQUE, (0.5, 1.8), PLAN_2D | {"normalization": "zscore", "largest_component": "joint"}),
        pytest.param(np.eye(4), (0.5, 1.8), PLAN_2D | {"normalization": "zscore"}, marks=slow),
        pytest.param(OBLIQUE, (0.3, 0.6), PLAN_3D | {"normalization": "minmax", "largest_component": True}, marks=slow),
        pytest.param(
            OBLIQUE, (0.2, 0.7), PLAN_3D | {"normalization": "window", "intensity_window": (-800, 600)}, marks=slow
        ),
        pytest.param(
            OBLIQUE, (30, 60), {"normalization": "none", "patch_size": (16, 16, 16), "coarsening": 2}, marks=slow
        ),
        pytest.param(
            OBLIQUE, (30, 60), {"normalization": "none", "patch_size": (88, 80), "patching": "resize"}, marks=slow
        ),
    ],
)
def test_stock_components_give_the_masks_of_the_full_bundle(bundle, tmp_path, affine, thresholds, fields):
    install_threshold_model(bundle, thresholds, **fields)
    (tmp_path / "scans").mkdir()
    write_nifti(tmp_path / "scans/a.nii", 20 * IMAGE - 1000 if "intensity_window" in fields else IMAGE, affine)
    min_dice = 0.9 if "patching" in fields else 0.97  # Nearest-neighbour resizing breaks ties differently.
    np.testing.assert_allclose(
        assert_same_masks(bundle, tmp_path / "scans", "a", min_dice=min_dice).affine, affine, atol=1e-5
    )


@slow
def test_slices_are_smoothed_as_in_the_full_bundle(bundle, tmp_path):
    install_threshold_model(
        bundle, (30, 60), normalization="none", patch_size=(24, 24), spacing=(1, 1), slice_smoothing=0.3
    )
    (tmp_path / "scans").mkdir()
    write_nifti(tmp_path / "scans/a.nii", IMAGE * (np.arange(SIZE[2]) != 7), np.diag([1, 1, 3, 1]))
    assert assert_same_masks(bundle, tmp_path / "scans", "a", min_dice=0.99).get_fdata()[..., 7].any()


def test_channel_files_are_stacked_in_the_planned_order(bundle, tmp_path):
    fields = {"normalization": "zscore", "in_channels": 2, "channel_names": ("t2", "adc")}
    install_threshold_model(bundle, (0.5, 1.8), **PLAN_3D, **fields)
    (tmp_path / "scans").mkdir()
    write_nifti(tmp_path / "scans/a_t2.nii", IMAGE[::-1], OBLIQUE)
    write_nifti(tmp_path / "scans/a_adc.nii", 9 * IMAGE, OBLIQUE)
    assert_same_masks(bundle, tmp_path / "scans", "a", "a_t2")


@slow
def test_a_model_of_2d_images_reads_png_files(bundle, tmp_path):
    install_threshold_model(bundle, (0.5, 1.5), normalization="zscore", patch_size=(24, 24))
    (tmp_path / "scans").mkdir()
    PIL.Image.fromarray(np.uint8(IMAGE[..., 7].T)).save(tmp_path / "scans/a.png")
    assert_same_masks(bundle, tmp_path / "scans", "a")


@pytest.mark.parametrize("dims", [2, pytest.param(3, marks=slow)])
def test_monai_loads_every_architecture_from_one_file_for_python_3_11(bundle, dims):
    names = tuple(name for name in ARCHITECTURES if (name, dims) != ("resnet18", 3))
    plan = Plan(normalization="zscore", patch_size=(8,) * dims, networks=names, width=2, levels=3)
    members = [ARCHITECTURES[name](dims, 1, 2, 2, 3, 0.5) for name in names]
    save_weights(bundle, members, plan)
    packed = pack_bundle(bundle)
    (script,) = packed.rglob("*.py")
    imports = [
        node
        for node in ast.walk(ast.parse(script.read_text(), feature_version=(3, 11)))
        if "Import" in type(node).__name__
    ]
    modules = {(getattr(node, "module", None) or node.names[0].name).partition(".")[0] for node in imports}
    assert modules - sys.stdlib_module_names == {"torch", "monai"}
    network = monai.bundle.load(packed.name, bundle_dir=packed.parent, source="github", workflow_type="inference")
    image = torch.rand(2, 1, *plan.patch_size)
    torch.testing.assert_close(network.eval()(image), Ensemble(members).eval()(image))


def test_a_2d_network_processes_a_volume_slice_by_slice():
    volume = torch.rand(2, 2, 3, 4, 5)
    actual = Network([torch.nn.Identity()], spatial_dims=2)(volume)
    torch.testing.assert_close(actual, volume.softmax(dim=1))


@slow
def test_the_checks_of_the_model_zoo_pass_without_semiseg(bundle):
    plan = Plan(
        normalization="zscore", patch_size=(8, 8), spacing=(1, 1), networks=tuple(ARCHITECTURES), width=2, levels=3
    )
    save_weights(bundle, [architecture(2, 1, 2, 2, 3, 0.5) for architecture in ARCHITECTURES.values()], plan)
    packed = pack_bundle(bundle)
    script = """
import sys, torch
sys.modules.update(dict.fromkeys(["semiseg", "common"]))
from monai.bundle import ckpt_export, create_workflow, verify_net_in_out
files = {"meta_file": "configs/metadata.json", "config_file": "configs/inference.json", "bundle_root": "."}
verify_net_in_out(net_id="network_def", **files)
ckpt_export(net_id="network_def", filepath="model.ts", ckpt_file="models/model.pt", **files)
assert torch.jit.load("model.ts")(torch.rand(1, 1, 8, 8, 5)).shape == (1, 2, 8, 8, 5)
assert create_workflow(workflow_type="inference", **files).check_properties() == []
"""
    result = run_command([sys.executable, "-c", script], cwd=packed)
    assert result.returncode == 0, result.stderr
    assert "semiseg" not in read_json(packed / "configs/metadata.json")["required_packages_version"]


def test_a_step_without_a_stock_equivalent_is_named(bundle, tmp_path, capsys):
    install_threshold_model(bundle, (0, 1), normalization="zscore_once", patch_size=(8, 8, 8))
    archive = semiseg.pack(bundle, tmp_path / "packs", inference_only=True)
    assert "zscore_once has no stock equivalent" in capsys.readouterr().out
    assert b"zscore_once` has no stock equivalent" in zipfile.ZipFile(archive).read("bundle/docs/README.md")

    (bundle / "my_steps.py").write_text("class Smooth:\n    def __call__(self, item):\n        return item\n")
    edit_configs(bundle, **{"postprocessing#transforms#1": {"_target_": "my_steps.Smooth"}})
    with pytest.raises(InputError, match=r"postprocessing#transforms#1 \(my_steps.Smooth\) has no stock"):
        semiseg.pack(bundle, tmp_path / "rejected", inference_only=True)
    assert not (tmp_path / "rejected").exists()


@pytest.mark.parametrize(
    ("argument", "value"),
    [("postprocessing#transforms#1#enabled", True), ("postprocessing#transforms#0#label_values", [0, 1, 2])],
)
def test_an_edited_argument_of_a_translated_step_is_not_dropped(bundle, argument, value):
    install_threshold_model(bundle, (0, 1), normalization="zscore", patch_size=(8, 8, 8))
    edit_configs(bundle, **{argument: value})
    with pytest.raises(InputError, match=f"{argument} has no stock"):
        pack_bundle(bundle)
