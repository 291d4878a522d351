"""The planner's rules, on hand-written case statistics."""

import math
from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from common.datasets.planner import BYTES_PER_FEATURE, create_plan
from common.datasets.statistics import CaseStatistics, StructureStatistics
from common.schemas.plan import Plan


def plan_case(
    size,
    spacing_mm,
    thickness=20.0,
    lowest=0,
    memory_bytes=16e9,
    has_gpu=False,
    component_count=1,
    minutes=20,
    is_ct=None,
    case_count=1,
    foreground_fraction=0.1,
):
    affine = spacing_mm and np.diag([*spacing_mm, 1])
    voxel_count = foreground_fraction * math.prod(size)
    structures = {1: StructureStatistics(component_count, thickness, None, voxel_count, slice_overlaps=(0.5,) * 3)}
    statistics = CaseStatistics(
        None, 1, size, affine, spacing_mm, "", lowest, [], structures, {}, np.linspace(0, 200, 201), 0.8
    )
    return create_plan([statistics] * case_count, memory_bytes, has_gpu, minutes, is_ct).values


def test_thick_slices_make_a_2d_plan_in_their_acquisition_plane():
    assert plan_case((96, 64, 12), (1, 1, 8))["patch_size"] == [96, 64]
    assert plan_case((12, 96, 64), (8, 1, 1))["patch_size"] == [96, 64]
    assert plan_case((200, 150, 12), (1, 1, 8))["window_size"] == [144, 144]  # 1.5 patches of 96²
    assert len(plan_case((128, 96, 60), (1, 1, 2))["patch_size"]) == 3
    assert len(plan_case((200, 200, 10), None)["patch_size"]) == 2


def test_the_warmup_grows_with_the_number_of_labelled_volumes_or_slices():
    def plan_warmups(size, spacing_mm):
        return [plan_case(size, spacing_mm, case_count=count)["warmup_iterations"] for count in (1, 8, 20)]

    assert plan_warmups((64, 64, 64), (1, 1, 1)) == [300, 150 * 8 // 2, 1200]
    assert plan_warmups((64, 6, 64), (1, 8, 1)) == [600, 150 * 48 // 6, 2400]


def test_a_sparse_foreground_in_a_small_volume_is_sampled_with_more_and_smaller_patches():
    keys = ("patch_size", "window_size", "levels", "labeled_batch_size", "foreground_share")
    dense, sparse = (plan_case((64, 64, 19), (2, 2, 3), foreground_fraction=fraction) for fraction in (0.02, 0.002))
    assert list(map(dense.get, keys)) == [[64, 64, 16], None, 4, 2, 0]
    assert list(map(sparse.get, keys)) == [[32, 32, 16], [64, 64, 24], 4, 4, 0.5]
    assert "window_size" not in plan_case((200, 200, 200), (1, 1, 1), thickness=4, foreground_fraction=0.002)


def test_a_thin_volume_still_gets_a_deep_network():
    thin = plan_case((160, 160, 14), (1, 1, 2.5), thickness=4)
    assert (thin["levels"], thin["patch_size"][2]) == (4, 16)


def test_a_ct_gets_a_window_around_its_structures_and_other_scans_a_z_score():
    assert plan_case((64, 64, 64), (1, 1, 1), lowest=-1024)["intensity_window"] == [1 - 50, 199 + 50]
    assert plan_case((64, 64, 64), (1, 1, 1))["normalization"] == "zscore"


def test_a_declared_modality_overrides_the_intensities():
    assert plan_case((64, 64, 64), (1, 1, 1), lowest=-200, is_ct=True)["intensity_window"] == [1 - 50, 199 + 50]
    assert plan_case((64, 64, 64), (1, 1, 1), lowest=-1024, is_ct=False)["normalization"] == "zscore"


def test_a_large_scan_is_coarsened_but_not_beyond_its_thinnest_structure():
    assert plan_case((32, 48, 32), (1, 1, 1))["spacing"] == [1, 1, 1]
    assert 7.2 < plan_case((512, 512, 600), (0.8, 0.8, 0.8), thickness=50)["spacing"][0] < 7.4  # 2.5 patches of 44³
    assert 2 <= plan_case((120, 120, 120), None)["coarsening"] < 2.1
    thin = plan_case((512, 512, 600), (0.8, 0.8, 0.8), thickness=10)
    assert (1.55 < thin["spacing"][0] <= 1.6, thin["foreground_share"]) == (True, 0.5)


def test_components_are_filtered_automatically_unless_the_labels_have_several():
    assert [
        plan_case((32, 32, 32), (1, 1, 1), component_count=component_count)["largest_component"]
        for component_count in (1, 2)
    ] == ["auto", False]


def test_connected_labels_alone_never_select_the_largest_component():
    def plan_largest_component(component_count):
        structures = {1: StructureStatistics(1, 20, None), 2: StructureStatistics(1, 20, None)}
        statistics = CaseStatistics(
            None, 1, (32, 32, 32), None, None, "", 0, [], structures, component_count=component_count
        )
        return create_plan([statistics], 16e9, False).values["largest_component"]

    assert (plan_largest_component(1), plan_largest_component(2)) == ("auto", "auto")


def test_more_time_or_a_gpu_gives_a_larger_patch_and_finer_spacing():
    plans = [plan_case((200, 200, 200), (1, 1, 1), **budget) for budget in ({}, {"minutes": 120}, {"has_gpu": True})]
    for smaller, larger in pairwise(plans):
        assert math.prod(smaller["patch_size"]) < math.prod(larger["patch_size"])
        assert smaller["spacing"][0] > larger["spacing"][0]
    assert [values["width"] for values in plans] == [16, 16, 32]


@given(
    st.tuples(*[st.integers(2, 700)] * 3),
    st.tuples(*[st.floats(0.1, 10)] * 3),
    st.floats(2e9, 1e11),
    st.booleans(),
    st.sampled_from([0.001, 0.1]),
)
def test_any_scans_get_a_valid_plan_that_fits_the_memory(size, spacing_mm, memory_bytes, has_gpu, fraction):
    values = plan_case(size, spacing_mm, memory_bytes=memory_bytes, has_gpu=has_gpu, foreground_fraction=fraction)
    Plan.validate_values(
        {name: value for name, value in values.items() if name in Plan.model_fields} | {"networks": ["vnet"]}
    )
    features = math.prod(values["patch_size"]) * values["width"] * 2 * values["labeled_batch_size"]
    assert features * BYTES_PER_FEATURE <= memory_bytes / 2
