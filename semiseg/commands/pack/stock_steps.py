"""The stock MONAI components that are equivalent to each of semiseg's inference steps, as config entries."""

from collections.abc import Sequence
from typing import Any

import nibabel
import numpy as np

from common.inference.sliding_window import WindowInferer
from common.io.geometry import IDENTITY_AFFINES, SLICE_ANISOTROPY_RATIO
from common.schemas.plan import Plan
from common.settings import PredictionSettings

Component = dict[str, Any]

# A plan that sets any other field raises `InputError`, because nothing here would reproduce it.
TRANSLATED_PLAN_FIELDS = {
    *("spacing", "coarsening", "orientation", "ignore_identity_affine", "intensity_window", "normalization"),
    *("patching", "patch_size", "window_size", "window_stride", "networks", "width", "levels", "dropout"),
    *("in_channels", "channel_names", "label_values", "class_names", "ignore_value", "slice_smoothing"),
}
GAUSSIAN_SIGMA_SCALE, UNIFORM_SIGMA_SCALE = 0.125, 1000.0


def count_scan_axes(settings: PredictionSettings) -> int:
    """Return 2 if the model segments 2D images without geometry, such as PNG files, and 3 if it segments volumes."""
    plan, sizes = settings.plan, settings.model.provenance.ranges.size if settings.model else ()
    is_planar = len(sizes) == 2 if sizes else plan.spatial_dims == 2 and plan.patching == "crop"
    return 2 if is_planar and not (plan.spacing or plan.orientation) else 3


def _create_transform(name: str, keys: str = "image", **arguments: object) -> Component:
    return {"_target_": name, "keys": keys, **arguments}


def _extend_to_slices(values: Sequence[Any], axis_count: int, slice_value: object) -> list[Any]:
    """Append `slice_value` to the `values` of a 2D plan, if scans have three axes."""
    return [*values, slice_value][:axis_count]


def translate_loading(settings: PredictionSettings) -> list[Component]:
    """Return the transforms for `LoadScand`."""
    return [
        _create_transform("LoadImaged"),
        _create_transform("EnsureChannelFirstd"),
        _create_transform("EnsureTyped", dtype="$torch.float32"),
    ]


def translate_resampling(settings: PredictionSettings) -> list[Component]:
    """Return the transforms for `ResampleScand`."""
    plan, axis_count, steps = settings.plan, count_scan_axes(settings), []
    if plan.ignore_identity_affine:
        steps.append(_replace_identity_affine(plan))
    if plan.orientation:
        steps.append(_create_transform("Orientationd", axcodes=plan.orientation))
        steps += [_move_thick_axis_last()] * (plan.spatial_dims == 2)
    if plan.spacing:
        spacing_mm = _extend_to_slices([length * plan.coarsening for length in plan.spacing], axis_count, -1)
        steps.append(_create_transform("Spacingd", pixdim=spacing_mm, mode="bilinear", scale_extent=True))
    elif plan.coarsening > 1:
        zoom = _extend_to_slices([1 / plan.coarsening] * plan.spatial_dims, axis_count, 1)
        steps.append(_create_transform("Zoomd", zoom=zoom, mode="linear", keep_size=False))
    return steps


def _format_meta_tensor(values: str, affine: str) -> str:
    """Return an expression for the image `x` with other `values` and `affine`, and the same operations to invert."""
    return f"monai.data.MetaTensor({values}, {affine}, dict(x.meta), list(x.applied_operations))"


def _replace_identity_affine(plan: Plan) -> Component:
    orientation = nibabel.orientations.axcodes2ornt(tuple(plan.orientation or "RAS"))
    affine = np.diag([0.0, 0, 0, 1])
    affine[orientation[:, 0].astype(int), range(3)] = orientation[:, 1] * [*(plan.spacing or ()), 1, 1, 1][:3]
    diagonals = [np.diag(identity).tolist() for identity in IDENTITY_AFFINES]
    is_identity = f"any(np.allclose(x.affine.cpu(), np.diag(diagonal)) for diagonal in {diagonals})"
    replaced = _format_meta_tensor("x.as_tensor()", f"torch.tensor({affine.tolist()})")
    return _create_transform(
        "Lambdad",
        _desc_="A scan with an identity affine has the orientation and spacing of the training scans.",
        func=f"$lambda x: {replaced} if {is_identity} else x",
    )


def _move_thick_axis_last() -> Component:
    """`Orientationd` alone would slice an oblique stack, as of the heart, along the wrong axis. It inverts both."""
    axes = f"sorted(range(3), key=lambda axis: bool(x.pixdim[axis] >= {SLICE_ANISOTROPY_RATIO} * x.pixdim.median()))"
    permuted = _format_meta_tensor("x.as_tensor().permute(0, *[axis + 1 for axis in axes])", "x.affine[:, [*axes, 3]]")
    return _create_transform(
        "Lambdad",
        _desc_="The network is 2D, so an axis that is much coarser than the others becomes the slice axis.",
        func=f"$lambda x: (lambda axes: {permuted})({axes})",
    )


def translate_normalization(settings: PredictionSettings) -> list[Component]:
    """Return the transforms for `NormalizeScand`."""
    plan, steps = settings.plan, []
    if window := plan.intensity_window:
        low, high = (0, 1) if plan.normalization == "window" else window
        arguments = {"a_min": window[0], "a_max": window[1], "b_min": low, "b_max": high, "clip": True}
        steps.append(_create_transform("ScaleIntensityRanged", "image", **arguments))
    if plan.normalization == "minmax":
        steps.append(_create_transform("ScaleIntensityd", channel_wise=True))
    elif plan.normalization in ("zscore", "zscore_once"):
        axes = list(range(1, count_scan_axes(settings) + 1))
        description = (
            "A z-score of each channel. Invertd would apply the inverse of NormalizeIntensityd to predictions."
        )
        zscore = f"$lambda x: (x - x.mean({axes}, keepdim=True)) / x.std({axes}, correction=0, keepdim=True)"
        steps.append(_create_transform("Lambdad", _desc_=description, func=zscore))
    return steps


def translate_resizing(settings: PredictionSettings) -> list[Component]:
    """Return the transforms for the resizing that `WindowInferer` does."""
    size = _extend_to_slices(settings.plan.patch_size, count_scan_axes(settings), -1)
    return [_create_transform("Resized", spatial_size=size, mode="nearest-exact")] * (
        settings.plan.patching == "resize"
    )


def translate_inferer(settings: PredictionSettings) -> list[Component]:
    """Return the inferer for `WindowInferer`. The window of a 2D model spans all slices, with equal weights."""
    inferer, axis_count = WindowInferer(settings), count_scan_axes(settings)
    sigma_scales = [GAUSSIAN_SIGMA_SCALE] * settings.plan.spatial_dims
    return [
        {
            "_target_": "SlidingWindowInferer",
            "roi_size": _extend_to_slices(settings.plan.window, axis_count, -1),
            "sw_batch_size": 1,
            "overlap": _extend_to_slices(np.atleast_1d(inferer.overlap).tolist(), axis_count, 0),
            "mode": str(inferer.mode),
            "sigma_scale": _extend_to_slices(sigma_scales, axis_count, UNIFORM_SIGMA_SCALE),
        }
    ]


def _smooth_slices(weight: float) -> Component:
    neighbours = "torch.cat([x[..., :1], x[..., :-1]], -1) + torch.cat([x[..., 1:], x[..., -1:]], -1)"
    return _create_transform(
        "Lambdad",
        "pred",
        _desc_="Each slice is averaged with its neighbours.",
        func=f"$lambda x: {1 - 2 * weight:g} * x + {weight:g} * ({neighbours})",
    )


def translate_argmax(settings: PredictionSettings) -> list[Component]:
    """Return the transforms for `ToLabelValuesd`, up to the class indices."""
    weight = settings.plan.slice_smoothing
    original = _format_meta_tensor("x.as_tensor()", "torch.as_tensor(x.meta['original_affine'])")
    restore_affine = _create_transform(
        "Lambdad", "pred", _desc_="Restore an identity affine.", func=f"$lambda x: {original}"
    )
    return [
        *[_smooth_slices(weight)] * bool(weight and count_scan_axes(settings) == 3),
        _create_transform("Invertd", "pred", transform="@preprocessing", orig_keys="image", nearest_interp=False),
        _create_transform("AsDiscreted", "pred", argmax=True),
        *[restore_affine] * settings.plan.ignore_identity_affine,
    ]


def translate_component_filter(settings: PredictionSettings) -> list[Component]:
    """Return the transforms for `KeepLargestd`."""
    if settings.largest_component in (False, "auto"):
        return []
    classes, is_per_class = list(range(1, settings.plan.num_classes)), settings.largest_component != "joint"
    name = "KeepLargestConnectedComponentd"
    return [_create_transform(name, "pred", applied_labels=classes, is_onehot=False, independent=is_per_class)]


def describe_differences(settings: PredictionSettings) -> list[str]:
    """Return a sentence for each step that has no exact stock equivalent, with what the pack does instead."""
    plan, largest_component = settings.plan, settings.largest_component
    is_applicable = {
        "`normalization: zscore_once` has no stock equivalent. A scan is z-scored even if it already is.": (
            plan.normalization == "zscore_once"
        ),
        "`patching: resize` has no exact stock equivalent. `Resized` selects slightly different pixels.": (
            plan.patching == "resize"
        ),
        "`largest_component: auto` has no stock equivalent. Small, uncertain components are kept.": (
            largest_component == "auto" and settings.model and settings.model.provenance.connected_structures
        ),
        "`largest_component: joint` has no exact stock equivalent. A class that is detached from the largest "
        "component is removed.": largest_component == "joint" and plan.num_classes > 2,
    }
    return [sentence for sentence, applies in is_applicable.items() if applies]
