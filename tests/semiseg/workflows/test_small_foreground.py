"""Training on whole scans whose foreground is a small fraction of the voxels."""

import numpy as np
import pytest
import torch

import semiseg
from tests.support import (
    SHORT_RUN,
    build_component,
    have_same_weights,
    load_stored,
    read_fast_recipe,
    read_nifti,
    signal_at_iteration,
    write_nifti,
)


def write_whole_scans(root):
    """A CT with two small glands, which fill 0.2% of it."""
    for index in range(3):
        image, label = np.random.default_rng(index).normal(-90, 20, (64, 60, 56)), np.zeros((64, 60, 56), np.uint8)
        label[8 + index : 14 + index, 40:46, 10:16] = label[44:50, 40 + index : 46 + index, 12:18] = 1
        image[label > 0] += 200
        image[:, :3] = -1000
        write_nifti(root / f"{index}.nii", image.astype(np.int16))
        if index < 2:
            write_nifti(root / f"{index}_seg.nii", label)
    return root


class ThresholdNetwork(torch.nn.Module):
    """Correct without training, so that no test depends on the outcome of a short run."""

    def __init__(self):
        super().__init__()
        self.threshold = torch.nn.Parameter(torch.tensor(0.1))

    def forward(self, image):
        margin = 10 * (image - self.threshold)
        return torch.cat([-margin, margin], dim=1)


small_patches = pytest.mark.parametrize("shape", [{"patch_size": [8, 8, 8]}, {"patch_size": [8, 8], "spacing": [1, 1]}])


@small_patches
def test_patches_favour_a_tiny_foreground_with_or_without_labels_and_both_components_are_kept(tmp_path, shape):
    scans = write_whole_scans(tmp_path / "scans")
    bundle, has_foreground = semiseg.new(tmp_path / "bundle", scans), []
    assert (read_fast_recipe(bundle)["normalization"], read_fast_recipe(bundle)["largest_component"]) == (
        "window",
        False,
    )

    class RecordingHandler:
        def attach(self, trainer):
            losses = trainer.losses
            trainer.losses = lambda batch: has_foreground.append(batch.images.flatten(1).amax(1) > 0.4) or losses(batch)

    network = {"network_def#custom_networks": [ThresholdNetwork()]}
    settings = SHORT_RUN | shape | {"levels": 2, "max_iterations": 100, "foreground_share": 0.5, "learning_rate": 1e-9}
    settings |= {"warmup_share": 0, "appearance_change": 0}
    semiseg.train(
        bundle,
        dataset_dir=scans,
        networks=["custom"],
        **settings,
        **network,
        **{"train#handlers": [RecordingHandler()]},
    )
    labeled, unlabeled = torch.stack(has_foreground).float().split(2, dim=1)
    assert labeled.mean() > 0.4
    assert unlabeled[:25].mean() < 0.2 < 0.35 < unlabeled[25:].mean()
    mask = read_nifti(semiseg.predict(bundle, dataset_dir=scans / "2.nii", **network) / "2.nii.gz")
    assert (mask[10:16, 40:46, 10:16].mean(), mask[44:50, 42:48, 12:18].mean(), mask.sum()) == (1, 1, 2 * 6**3)


@small_patches
def test_a_run_with_foreground_estimation_resumes_exactly(tmp_path, shape):
    scans = write_whole_scans(tmp_path / "scans")
    bundle = semiseg.new(tmp_path / "bundle", scans)
    settings = SHORT_RUN | shape | {"dataset_dir": scans, "levels": 2, "max_iterations": 16, "foreground_share": 0.5}
    with pytest.raises(SystemExit):
        semiseg.train(bundle, **settings, output_dir=tmp_path / "resumed", **signal_at_iteration(10))
    assert load_stored(tmp_path / "resumed" / "checkpoint.pt")["training"]["scout"]["findings"]
    assert have_same_weights(
        semiseg.train(bundle, **settings), semiseg.train(bundle, **settings, output_dir=tmp_path / "resumed")
    )


def test_a_sparse_foreground_is_warped_more_strongly_unless_the_user_overrides_that(tmp_path):
    scans = write_whole_scans(tmp_path / "scans")
    bundle = semiseg.new(tmp_path / "bundle", scans, max_minutes=60)

    def get_strength(**settings):
        return build_component(
            "train#augmentation#transforms#0", bundle=bundle, dataset_dir=str(scans), **settings
        ).strength

    assert (get_strength(), get_strength(warp_strength=0.5)) == (1.7, 0.5)
    with pytest.raises(semiseg.InputError, match="warp_strength: should be a number from 0 to 4"):
        semiseg.train(bundle, dataset_dir=scans, warp_strength="strong")
