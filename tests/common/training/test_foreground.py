from unittest.mock import Mock

import numpy as np
import pytest
import torch
from monai.transforms import Compose

from common.data.batch import BatchLoader
from common.data.cache import PreprocessedCase
from common.data.foreground import choose_point, crop_dilated_mask, sample_foreground_points
from common.io.geometry import ResamplingGeometry
from common.training.handlers.foreground import ForegroundEstimator
from common.transforms.postprocessing import KeepLargestd
from semiseg import RandPatchd
from tests.support import TINY_SETTINGS, build_component

SIZE = (64, 48, 6)
WINDOW_VOXELS = 7 * 5 * 16 * 16 * 6  # Of one prediction of a scan of this size.


def create_mask():
    mask = torch.zeros(SIZE, dtype=torch.uint8)
    mask[20:28, 4:8, 2] = 1
    return mask


def create_estimator(mask, case_count=1, **overrides):
    """Return an estimator for `case_count` unlabelled cases, whose `predict` is a mock that returns `mask`."""
    values = TINY_SETTINGS | {"dataset_dir": ".", "confine_pseudo_labels": True, "largest_component": True}
    settings, grid = build_component("settings", **values | overrides), ResamplingGeometry.create_identity(SIZE)
    case = PreprocessedCase("", None, None, torch.zeros(1, *SIZE), mask[None], None, None, grid, "", "")
    loader = BatchLoader(settings, Compose([RandPatchd(("image", "label"), (16, 16))]), [case], [case] * case_count)
    return ForegroundEstimator(settings, loader, Mock(return_value=mask))


def test_the_dilated_mask_extends_eight_pixels_and_one_slice_beyond_the_structure():
    estimator = create_estimator(create_mask())
    estimator.update(500, 1000)
    cells = estimator.loader.estimates[0]["surroundings"]
    expected = torch.zeros(SIZE, dtype=torch.uint8)
    expected[12:36, :16, 1:4] = 1
    assert np.array_equal(crop_dilated_mask(cells, SIZE, [slice(None)] * 3, 2), expected)
    assert np.array_equal(crop_dilated_mask(cells, SIZE, [slice(10, 99), slice(3, 20), 3], 2), expected[10:, 3:20, 3])


@pytest.mark.parametrize(
    ("mask", "settings"),
    [
        (0 * create_mask(), {}),
        (create_mask(), {"label_values": [0, 1, 2]}),
        (create_mask(), {"largest_component": False, "foreground_share": 0.5}),
    ],
)
def test_there_is_no_prior_if_a_class_is_absent_or_may_have_several_components(mask, settings):
    estimator = create_estimator(mask, **settings)
    estimator.update(500, 1000)
    assert estimator.loader.estimates[0]["surroundings"] is None


def test_a_case_is_estimated_after_a_quarter_of_the_run_and_again_when_the_estimate_is_stale():
    estimator, steps = create_estimator(create_mask()), set()
    for step in range(0, 10_000, 100):
        estimator.update(step, 10_000)
        steps |= {estimate["step"] for estimate in estimator.loader.estimates.values()}
    assert sorted(steps) == [2500, 4000, 5500, 7000, 8500]
    assert estimator.estimate_total_voxels(10_000) == estimator.spent_voxels == 5 * WINDOW_VOXELS


def test_the_voxel_budget_limits_the_predictions_of_many_cases():
    estimator = create_estimator(create_mask(), case_count=1000)
    for step in range(1000):
        estimator.update(step, 1000)
    trained_voxels = 1000 * 4 * 16 * 16
    assert estimator.predict.call_count == trained_voxels // 2 // WINDOW_VOXELS + 1


def test_drawing_a_batch_never_runs_the_model():
    estimator = create_estimator(create_mask(), foreground_share=0.5)
    assert all(estimator.loader(step).foreground_prior is None for step in range(500, 510))
    estimator.predict.assert_not_called()
    estimator.update(500, 1000)
    assert estimator.loader(999).foreground_prior.shape == (2, 16, 16)  # The estimate is stale by this step.
    estimator.predict.assert_called_once()


@pytest.mark.parametrize(("estimate_count", "is_replaced"), [(19, False), (20, True)])
def test_cases_with_an_estimate_replace_the_others_once_there_are_twenty(estimate_count, is_replaced):
    estimator = create_estimator(create_mask(), case_count=1000)
    estimator.update(500, 1000)
    loader = estimator.loader
    loader.estimates = dict.fromkeys(range(estimate_count), next(iter(loader.estimates.values())))
    assert all(loader(step).foreground_prior is not None for step in range(500, 520)) == is_replaced
    assert torch.equal(loader(500).images, loader(500).images)


def test_a_point_is_within_one_slice_of_its_structure_whichever_slice_was_drawn():
    mask, random = torch.zeros(30, 30, 60, dtype=torch.uint8), np.random.default_rng(0)
    mask[2:6, 2:6, 5:8] = mask[20:24, 20:24, 50:53] = 1
    for plane in range(60):
        row, column, chosen = choose_point(sample_foreground_points(mask.numpy()), plane, random)
        assert mask[row, column, chosen - 1 : chosen + 2].any()
        assert (chosen == plane) == (4 <= plane <= 8 or 49 <= plane <= 53)


def test_joint_filtering_keeps_a_disconnected_structure():
    mask = torch.zeros(1, 20, 20, dtype=torch.uint8)
    mask[0, :8, :8], mask[0, 9:14, :8] = 1, 2
    organs = mask.clone()
    mask[0, 18, 18] = 2
    assert torch.equal(KeepLargestd("pred", "joint")({"pred": mask})["pred"], organs)


def test_joint_filtering_prefers_the_component_with_every_class_to_a_larger_one():
    mask = torch.zeros(1, 20, 20, dtype=torch.uint8)
    mask[0, :3, :3], mask[0, 3:6, :3], mask[0, 6:8, :2] = 1, 7, 1
    heart = mask.clone()
    mask[0, 12:18, 12:18] = 1
    assert torch.equal(KeepLargestd("pred", "joint")({"pred": mask})["pred"], heart)
    assert KeepLargestd("pred", True)({"pred": mask})["pred"][0, [0, 4, 12], [0, 0, 12]].tolist() == [0, 7, 1]
