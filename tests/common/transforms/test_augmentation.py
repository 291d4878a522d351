import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from common.data.batch import Batch
from common.io.geometry import ResamplingGeometry
from common.transforms.intensity import RandAppearanced
from common.transforms.resampling import resample_to_network
from common.transforms.spatial import RandPatchd, RandTurnedd, rotate_nearest
from common.transforms.warping import RandWarpedPatchd

seeds = st.integers(0, 2**31)


def create_coordinate_image(size):
    """Return an image whose channels are the 1-based coordinates of each voxel."""
    return torch.stack(torch.meshgrid([torch.arange(1.0, length + 1) for length in size], indexing="ij"))


def warp_item(item, patch, seed, **settings):
    return RandWarpedPatchd(["image", "label"], patch, **settings).set_random_state(seed)(item)


def fit_linear_map(patch):
    """Return the least-squares matrix from the voxel coordinates of `patch` to its source coordinates."""
    coordinates = create_coordinate_image(patch.shape[1:]).flatten(1).T.double()
    design = torch.cat([coordinates, torch.ones(len(coordinates), 1)], dim=1)
    return torch.linalg.lstsq(design, patch.flatten(1).T.double()).solution[:-1].T.numpy()


@pytest.mark.parametrize("strength", [0, 1, 2])
def test_the_range_of_the_zoom_is_proportional_to_the_strength(strength):
    item = {"image": create_coordinate_image((200, 200)), "point": np.array([100, 100])}
    patches = [warp_item(item, (16, 16), seed, rotation=0, strength=strength)["image"] for seed in range(60)]
    log_zooms = [np.log(np.linalg.det(fit_linear_map(patch))) / 2 for patch in patches]
    assert np.std(log_zooms) == pytest.approx(0.3 * strength / 3**0.5, rel=0.25, abs=1e-4)  # Of a uniform distribution.


@given(seeds, st.sampled_from([(8, 12), (6, 8, 10)]))
def test_a_warped_label_stays_aligned_and_the_patch_contains_the_point(seed, patch):
    size = (61, 64, 58)[: len(patch)]
    image, point = create_coordinate_image(size), np.array([30, 25, 33][: len(patch)])
    item = warp_item({"image": image, "label": image.byte(), "point": point}, patch, seed, rotation=180)
    assert (item["image"].shape, item["label"].dtype) == ((len(patch), *patch), torch.uint8)
    assert (item["image"] - item["label"]).abs().max() <= 0.501
    assert (item["image"].movedim(0, -1) - torch.from_numpy(point + 1)).norm(dim=-1).min() < 3


@pytest.mark.parametrize("patch", [(16, 16), (12, 12, 12)])
def test_a_patch_is_mirrored_only_if_mirror_is_set(patch):
    item = {"image": create_coordinate_image([70] * len(patch)), "point": np.full(len(patch), 35)}

    def get_determinant_signs(mirror):
        patches = (warp_item(item, patch, seed, rotation=180, mirror=mirror)["image"] for seed in range(20))
        return {np.sign(np.linalg.det(fit_linear_map(image))) for image in patches}

    assert (get_determinant_signs(False), get_determinant_signs(True)) == ({1}, {-1, 1})


def test_only_the_listed_axes_are_mirrored():
    item = {"image": create_coordinate_image([70, 70]), "point": np.full(2, 35)}
    patches = (warp_item(item, (16, 16), seed, rotation=0, mirror=[1])["image"] for seed in range(12))
    assert {tuple(np.sign(fit_linear_map(patch).diagonal())) for patch in patches} == {(1, 1), (1, -1)}


@given(seeds, st.sampled_from([(16, 24), (12, 16, 10)]))
def test_the_sampling_grid_maps_the_weak_view_onto_the_patch(seed, patch):
    size = (61, 64, 58)[: len(patch)]
    item = {"image": create_coordinate_image(size), "point": np.array([30, 25, 33][: len(patch)])}
    item = warp_item(item, patch, seed, rotation=180, mirror=True, plain_weak=True)
    assert fit_linear_map(item["weak"]) == pytest.approx(np.eye(len(patch)), abs=1e-6)
    moved = Batch(item["image"][None], torch.empty(0), sampling_grid=item["sampling_grid"][None]).from_weak(
        item["weak"][None]
    )[0]
    is_inside = item["sampling_grid"].abs().amax(-1) < 0.9
    assert is_inside.any()
    torch.testing.assert_close(moved[:, is_inside], item["image"][:, is_inside], rtol=0, atol=1e-3)


@pytest.mark.parametrize("degrees", [-19.3, 7.1])
def test_a_slice_is_rotated_as_scipy_rotates_it(degrees):
    image = torch.arange(1, 40 * 56 + 1).view(1, 40, 56)
    expected = ndimage.rotate(image[0].numpy(), degrees, reshape=False, order=0, mode="grid-constant")
    padded = torch.nn.functional.pad(image, (0, 9, 0, 5))[None]
    rotated = rotate_nearest(padded, np.radians([degrees]), np.array([[40, 56]]))
    assert (rotated[0, 0, :40, :56].numpy() == expected).mean() > 0.999


def test_reflections_and_rotations_have_the_published_probabilities():
    image, transform = (
        create_coordinate_image((30, 30))[:1] * 30 + create_coordinate_image((30, 30))[1:],
        RandTurnedd(["image", "label"], 0.5, 20),
    )
    items = [transform.set_random_state(seed)({"image": image, "label": image.int()}) for seed in range(800)]
    assert all(item["image"].int().equal(item["label"]) for item in items)
    reflections = [np.rot90(image[0].numpy(), quarters)[::-1] for quarters in range(4)]
    frequencies = [
        np.mean([np.array_equal(item["image"][0], expected) for item in items]) for expected in [image[0], *reflections]
    ]
    assert frequencies == pytest.approx([0.27, *[0.125] * 4], abs=0.04)  # The smallest rotations move no pixel.


def test_the_rotation_is_in_degrees():
    item = {"image": create_coordinate_image([99, 99]), "point": np.full(2, 49)}
    matrices = [fit_linear_map(warp_item(item, (32, 32), seed, rotation=40)["image"]) for seed in range(60)]
    angles = [np.degrees(np.arctan2(matrix[1, 0] - matrix[0, 1], matrix.trace())) for matrix in matrices]
    assert 32 < max(np.abs(angles)) < 45


@given(seeds, st.integers(0, 29), st.integers(0, 4))
def test_a_plain_patch_contains_its_point(seed, row, column):
    image = torch.zeros(1, 30, 5)
    image[0, row, column] = 1
    assert RandPatchd("image", (8, 8)).set_random_state(seed)({"image": image, "point": (row, column)})["image"].any()


@given(seeds, st.sampled_from([(2, 24, 20), (1, 10, 12, 14)]))
def test_appearance_augmentation_is_seeded_and_correlates_with_its_input(seed, shape):
    image = torch.zeros(shape)
    image[:, : shape[1] // 2] = 2
    original = image.clone()
    first, second = (RandAppearanced("image").set_random_state(seed)({"image": image})["image"] for _ in range(2))
    assert torch.equal(first, second)
    assert torch.equal(image, original)
    assert not torch.allclose(first, image)
    assert np.corrcoef(first[0].flatten(), image[0].flatten())[0, 1] > 0.7


def test_a_blank_patch_stays_finite():
    for seed in range(20):
        assert (
            RandAppearanced("image").set_random_state(seed)({"image": torch.zeros(1, 8, 8)})["image"].isfinite().all()
        )


def test_halving_a_label_does_not_shift_it():
    ball = (create_coordinate_image((40, 40, 40)) - torch.tensor([20.3, 19.1, 21.6]).view(3, 1, 1, 1)).norm(dim=0) < 13
    grid = ResamplingGeometry.create_for_plan(ball.shape, None, None, None, coarsening=2)
    halved = resample_to_network(ball[None].byte(), grid, nearest=True)[0]
    assert halved.shape == (20, 20, 20)
    assert (2 * halved.nonzero().float().mean(0) + 0.5).tolist() == pytest.approx([19.3, 18.1, 20.6], abs=0.15)
