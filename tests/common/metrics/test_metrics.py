import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from medpy.metric import binary
from scipy.ndimage import gaussian_filter

from common.metrics.aggregation import compute_metrics, score_case, summarize_metrics
from common.schemas.label_map import IGNORE_INDEX
from common.schemas.plan import Plan
from common.training.losses import one_hot
from semiseg import MaskMetric
from semiseg.workflows.scoring import compute_mean_dice

DEVICES = [
    "cpu",
    pytest.param(
        "cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
    ),
]


def compute_medpy_scores(prediction, reference, spacing):
    overlaps = [measure(prediction, reference) for measure in (binary.dc, binary.jc)]
    return overlaps + [measure(prediction, reference, spacing) for measure in (binary.hd95, binary.asd)]


def sample_mask(random, shape, kind):
    field = random.standard_normal(shape)
    if kind == "one voxel":
        return field == field.max()
    if kind == "full":
        return np.ones(shape, bool)
    field = gaussian_filter(field, 3) if kind == "blobs" else field
    return field >= np.quantile(field, random.uniform(0.3, 0.98))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("has_spacing", [False, True])
@given(seed=st.integers(0, 10**6), kinds=st.tuples(*[st.sampled_from(["blobs", "noise", "one voxel", "full"])] * 2))
def test_scores_match_medpy(device, dims, has_spacing, seed, kinds):
    random = np.random.default_rng(seed)
    shape = tuple(random.integers(1, 36, dims))
    spacing = tuple(random.uniform(0.3, 10, dims)) if has_spacing else None
    masks = [sample_mask(random, shape, kind) for kind in kinds]
    scores = compute_metrics(*(torch.from_numpy(mask).to(device) for mask in masks), spacing)
    assert {score.device.type for score in scores} == {device}
    assert [score.item() for score in scores] == pytest.approx(compute_medpy_scores(*masks, spacing), rel=0, abs=1e-5)


def test_voxels_in_opposite_corners_are_a_diagonal_apart():
    first, second = torch.zeros(2, 4, 41, 13, dtype=torch.bool)
    first[0, 0, 0] = second[-1, -1, -1] = True
    assert compute_metrics(first, second, (2, 2, 2)).asd.item() == pytest.approx(2 * math.hypot(3, 40, 12))


def test_false_negatives_and_positives_score_worst_and_absent_classes_are_skipped():
    empty, full = torch.zeros(3, 2, dtype=torch.int32), torch.ones(3, 2, dtype=torch.int32)
    rows = [
        *score_case("false negative", empty, full, [1, 2], (1, 2)),
        *score_case("false positive", 2 * full, empty, [1, 2], (1, 2)),
        *score_case("perfect", full, full, [1, 2], (1, 2)),
        *score_case("absent", empty, empty, [1, 2], (1, 2)),
    ]
    summary = summarize_metrics(rows, 4, "mm")
    assert summary["classes"]["1"]["mean"] == {"dice": 0.5, "jaccard": 0.5, "hd95": 2.5, "asd": 2.5}
    assert summary["mean"] == {"dice": 0.25, "jaccard": 0.25, "hd95": 3.75, "asd": 3.75}
    assert (summary["num_missed"], summary["num_invented"], summary["num_cases"]) == (1, 1, 4)


@pytest.mark.parametrize(("index", "measure"), list(enumerate(["dice", "jaccard", "hd95", "asd"])))
def test_the_monai_metric_accumulates_and_skips_absent_classes(index, measure):
    random = np.random.default_rng(0)
    pairs = [[sample_mask(random, (20, 14), "blobs") for _ in range(2)] for _ in range(3)]
    metric = MaskMetric(measure)
    for pair in pairs:
        values = metric(*(one_hot(torch.from_numpy(mask)[None].long(), 3) for mask in pair), spacing=(1, 2.5))
        assert values.isnan().tolist() == [[False, True]]
    expected = np.mean([compute_medpy_scores(*pair, (1, 2.5))[index] for pair in pairs])
    assert metric.aggregate().item() == pytest.approx(expected, abs=1e-5)


def test_the_monai_metric_accepts_monais_spacing_formats_and_rejects_probabilities():
    first, second = torch.eye(4)[0].view(1, 1, 2, 2), torch.eye(4)[3].view(1, 1, 2, 2)
    for spacing in (0.5, np.array([0.5, 0.5]), [(0.5, 0.5)]):
        assert MaskMetric("asd")(first, second, spacing=spacing).item() == pytest.approx(math.sqrt(0.5))
    with pytest.raises(ValueError, match="only 0 and 1"):
        MaskMetric("dice")(0.9 * first, second)


def test_validation_averages_each_class_over_the_cases_that_have_it_and_skips_ignored_voxels():
    plan = Plan(normalization="none", patch_size=(16, 16), networks=("light",), label_values=(0, 3, 9), ignore_value=5)

    def compute_dice(*pairs):
        scans = [
            SimpleNamespace(mask=torch.tensor([mask]), native_label=torch.tensor([[label]])) for mask, label in pairs
        ]
        return compute_mean_dice(scans, lambda scan: scan.mask, plan)

    empty = ([0, 0, 0, 0], [0, 0, 0, 0])
    both, one = ([3, 3, 9, 0], [1, 0, 2, 2]), ([3, 0, 9, 0], [1, 0, IGNORE_INDEX, 0])
    assert compute_dice(both, one, empty) == pytest.approx(((2 / 3 + 1) / 2 + 2 / 3) / 2)
    assert compute_dice(empty) == 0
