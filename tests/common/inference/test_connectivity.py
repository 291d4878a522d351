"""`largest_component: auto`: the evidence, the components that it removes, and the foreground prior."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from monai.transforms import Compose

from common.data.batch import BatchLoader
from common.data.cache import PreprocessedCase
from common.inference.connectivity import ConnectivityEvidence
from common.io.geometry import ResamplingGeometry
from common.schemas.plan import Plan
from common.schemas.provenance import ConnectedStructure
from common.training.handlers.foreground import ForegroundEstimator
from semiseg import KeepLargestd, RandPatchd, ToLabelValuesd
from tests.support import TINY_SETTINGS, build_component

SIZE = (48, 48)
GRID = ResamplingGeometry.create_identity(SIZE)
# Squares as (row, column, length, value).
MAIN, SECOND, SPECK = (2, 2, 10, 1), (30, 30, 8, 1), (20, 40, 2, 1)
ADJACENT, DISTANT = (12, 2, 6, 2), (30, 2, 6, 2)


def draw_squares(*squares, dtype=np.uint8):
    array = np.zeros(SIZE, dtype)
    for row, column, length, value in squares:
        array[row : row + length, column : column + length] = value
    return array


def create_case(*squares):
    label = torch.from_numpy(draw_squares(*squares))[None]
    return PreprocessedCase("", None, None, torch.zeros(1, *SIZE), label, label, None, GRID, "", "")


def find_structures(label, predictions, label_count=3):
    plan = Plan(normalization="zscore", patch_size=(16, 16), networks=("unet",), label_values=(0, 1, 2))
    evidence = ConnectivityEvidence(plan, [create_case(*label)] * label_count)
    for index, squares in enumerate(predictions):
        evidence.add_prediction(index, draw_squares(*squares))
    return {structure.label_values: structure.min_voxels for structure in evidence.find_connected_structures()}


def test_a_structure_is_connected_only_after_twenty_scans_show_it():
    assert find_structures([MAIN], []) == {}
    assert find_structures([MAIN], [[MAIN, SPECK]] * 16 + [[]] * 30) == {}
    assert (1, 2) in find_structures([MAIN, ADJACENT], [[MAIN, ADJACENT, SPECK]] * 17)
    assert find_structures([MAIN, DISTANT], [], label_count=20) == {(1,): (100,), (2,): (36,)}


@pytest.mark.parametrize(("multiple_count", "expected"), [(4, {(1,), (2,)}), (5, {(2,)})])
def test_second_instances_in_over_a_tenth_of_the_predictions_rule_a_class_out(multiple_count, expected):
    predictions = [[MAIN, SECOND, DISTANT]] * multiple_count + [[MAIN, DISTANT]] * (40 - multiple_count)
    assert find_structures([MAIN, DISTANT], predictions).keys() == expected


@pytest.mark.parametrize(("multiple_count", "expected"), [(8, {(1, 2)}), (9, set())])
def test_a_union_of_classes_may_have_second_instances_in_a_fifth_of_the_predictions(multiple_count, expected):
    predictions = [[MAIN, ADJACENT, SECOND, (38, 30, 6, 2)]] * multiple_count
    predictions += [[MAIN, ADJACENT]] * (40 - multiple_count)
    assert find_structures([MAIN, ADJACENT], predictions).keys() == expected


def test_a_class_with_two_components_in_a_label_is_never_connected():
    assert find_structures([MAIN, SECOND, DISTANT], [[MAIN, DISTANT]] * 40) == {(2,): (36,)}


def postprocess_probabilities(foreground, structures, scale=1):
    grid = ResamplingGeometry((0, 1), (), tuple(scale * length for length in SIZE), SIZE)
    item = {"pred": torch.from_numpy(np.stack([1 - foreground, foreground])), "grid": grid}
    item = ToLabelValuesd("pred", [0, 7])(item | {"connected_structures": structures})
    return KeepLargestd("pred", "auto")(item)


@pytest.mark.parametrize("scale", [1, 3])
def test_only_a_component_that_is_both_small_and_uncertain_is_removed(scale):
    main, large_uncertain = (2, 2, 20, 0.9), (39, 2, 8, 0.7)  # The second is a sixth of the first.
    small_confident, small_uncertain = (30, 30, 4, 0.99), (40, 40, 4, 0.7)
    foreground = draw_squares(main, large_uncertain, small_confident, small_uncertain, dtype=np.float32)
    expected = postprocess_probabilities(foreground, (), scale)["pred"][0].clone()
    assert all(expected[scale * (row + 2), scale * (column + 2)] == 7 for row, column in [(40, 40), (40, 2), (30, 30)])
    removed_voxels = int(expected[38 * scale :, 38 * scale :].count_nonzero())
    expected[38 * scale :, 38 * scale :] = 0

    item = postprocess_probabilities(foreground, [ConnectedStructure(label_values=(7,), min_voxels=(100,))], scale)
    assert torch.equal(item["pred"][0], expected)
    assert item["removed_components"] == [removed_voxels]


@pytest.mark.parametrize(("prediction", "has_prior"), [([MAIN], True), ([MAIN, SECOND], False)])
def test_the_foreground_prior_waits_for_evidence_of_one_component(prediction, has_prior):
    values = {"dataset_dir": ".", "confine_pseudo_labels": True, "largest_component": "auto"}
    settings, case = build_component("settings", **TINY_SETTINGS | values), create_case(MAIN)
    loader = BatchLoader(settings, Compose([RandPatchd(("image", "label"), (16, 16))]), [case], [case] * 30)
    predict = Mock(return_value=torch.from_numpy(draw_squares(*prediction)))
    estimator = ForegroundEstimator(settings, loader, predict, ConnectivityEvidence(settings.plan, [case]))
    for step in range(5000, 5040):
        estimator.update(step, 10_000)
    priors = [estimate["surroundings"] is not None for estimate in loader.estimates.values()]
    assert priors == [False] * 18 + [has_prior] * 12


@pytest.mark.parametrize(("extra", "is_kept"), [([(30, 30, 12, 1)], False), ([SECOND, (38, 30, 6, 2)], True)])
def test_an_estimate_keeps_a_second_instance_but_not_a_large_component_that_lacks_a_class(extra, is_kept):
    values = {"dataset_dir": ".", "confine_pseudo_labels": True, "largest_component": "auto", "label_values": [0, 1, 2]}
    settings, case = build_component("settings", **TINY_SETTINGS | values), create_case(MAIN, ADJACENT)
    loader = BatchLoader(settings, Compose([RandPatchd(("image", "label"), (16, 16))]), [case], [case])
    evidence = ConnectivityEvidence(settings.plan, [case] * 20)
    for index in range(1, 10):
        evidence.add_prediction(index, draw_squares(MAIN, ADJACENT))
    predict = Mock(return_value=torch.from_numpy(draw_squares(MAIN, ADJACENT, *extra)))
    ForegroundEstimator(settings, loader, predict, evidence).update(5000, 10_000)
    estimate = loader.estimates[0]
    assert (estimate["points"] >= 30).any() == is_kept
    assert estimate["surroundings"][-4, -4] == is_kept
    assert estimate["surroundings"][0, 0]
