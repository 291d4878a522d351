"""Resampling to the network's grid, and back to a mask on the scan's grid."""

import nibabel
import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.io.geometry import ResamplingGeometry
from common.transforms.resampling import resample_to_network
from semiseg import ToLabelValuesd

SPACINGS = st.tuples(*[st.floats(0.5, 3)] * 3)


@given(
    st.permutations(range(3)),
    st.tuples(*[st.sampled_from([1, -1])] * 3),
    st.floats(-0.5, 0.5),
    SPACINGS,
    st.tuples(*[st.floats(0.5, 1.5)] * 3),
    st.tuples(*[st.integers(24, 40)] * 3),
    st.sampled_from(["RAS", "LPS", "SAL"]),
    st.integers(1, 9),
)
def test_a_label_overlays_itself_after_preprocessing_and_back(
    axes, signs, angle, spacing, zoom, size, orientation, thickness
):
    affine = np.eye(4)
    affine[:3, :3] = nibabel.eulerangles.euler2mat(angle, angle / 2) @ (np.eye(3)[:, axes] * signs * spacing)
    target = tuple(
        np.array(spacing)[list(ResamplingGeometry.create_for_plan(size, affine, spacing, orientation).axes)] * zoom
    )
    grid = ResamplingGeometry.create_for_plan(size, affine, spacing, orientation, target)
    label = torch.zeros(size, dtype=torch.int32)
    label[2:12, 5:20, 11:22], label[13:23, 3:14, 1:13] = 7, 300

    probabilities = resample_to_network(torch.stack([label == value for value in (0, 7, 300)]).float(), grid)
    item = {"pred": iter(probabilities.split(thickness, -1)), "grid": grid}
    restored = ToLabelValuesd("pred", (0, 7, 300))(item)["pred"][0]
    for value in (7, 300):
        actual, expected = (restored == value).nonzero().float(), (label == value).nonzero().float()
        assert 2 * ((restored == value) & (label == value)).sum() / (len(actual) + len(expected)) > 0.95
        assert (actual.mean(0) - expected.mean(0)).abs().max() < 0.25

    ornt = nibabel.orientations
    transform = ornt.ornt_transform(ornt.io_orientation(affine), ornt.axcodes2ornt(orientation))
    assert np.array_equal(grid.reorient_array(label.numpy()), ornt.apply_orientation(label.numpy(), transform))


@given(st.tuples(*[st.integers(1, 12)] * 3), st.tuples(*[st.integers(1, 12)] * 3), st.integers(1, 5))
def test_slabs_give_what_the_whole_interpolation_gives(size, native_size, thickness):
    probabilities = torch.rand(3, *size, generator=torch.Generator().manual_seed(0)).softmax(0)
    expected = torch.nn.functional.interpolate(probabilities[None], native_size, mode="trilinear")[0]
    item = {
        "pred": iter(probabilities.split(thickness, -1)),
        "grid": ResamplingGeometry((0, 1, 2), (), native_size, size),
    }
    result = ToLabelValuesd("pred", (0, 1, 2), uncertainty=True)(item)
    torch.testing.assert_close(expected.gather(0, result["pred"].long())[0], expected.amax(0))
    torch.testing.assert_close(result["uncertainty"][0], -(expected * expected.log2()).sum(0))


@given(st.lists(st.floats(-4, 4), min_size=5, max_size=5), st.booleans(), st.integers(0, 99))
def test_classes_that_cannot_win_change_no_voxel(biases, is_softmax, seed):
    scores = torch.randn(5, 4, 3, 2, generator=torch.Generator().manual_seed(seed))
    scores += torch.tensor(biases).view(5, 1, 1, 1)
    scores = scores.softmax(0) if is_softmax else scores
    expected = torch.nn.functional.interpolate(scores[None], (9, 8, 5), mode="trilinear")[0]
    item = {"pred": scores, "grid": ResamplingGeometry((0, 1, 2), (), (9, 8, 5), (4, 3, 2))}
    mask = ToLabelValuesd("pred", (0, 2, 4, 6, 8))(item)["pred"]
    torch.testing.assert_close(expected.gather(0, mask.long() // 2)[0], expected.amax(0))


def test_a_class_that_is_second_in_every_voxel_can_win_between_them():
    probabilities = torch.tensor([[0.55, 0.0], [0.45, 0.45], [0.0, 0.55]])[..., None]
    item = {"pred": probabilities, "grid": ResamplingGeometry((0, 1), (), (3, 1), (2, 1))}
    assert ToLabelValuesd("pred", (0, 1, 2))(item)["pred"].flatten().tolist() == [0, 1, 2]
