"""The spatial augmentation of the fast recipe. MONAI's transforms take one pass each, as long as the step itself."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from monai.config import KeysCollection
from scipy.spatial.transform import Rotation
from torch import Tensor

from common.base.errors import InputError
from common.runtime.device import to_device
from common.transforms.samples import BatchTransform, Samples

MAX_LOG_ZOOM, MAX_LOG_STRETCH = 0.3, 0.1  # Of the scale of all axes, and of each axis.
MAX_DISPLACEMENT = 0.04  # The largest standard deviation of a control point, as a fraction of the patch size.
MAX_STRENGTH = 4
CONTROL_POINT_COUNT = 5
# As fractions of the patch size: how far a patch may extend beyond the scan, and lie from the point that it contains.
MAX_OVERHANG, MAX_POINT_OFFSET = 0.08, 0.25


@cache
def _get_interpolation_weights(point_count: int, length: int, device: torch.device) -> Tensor:
    """Return (point_count, length): the weight of each control point in a linear interpolation."""
    weights = F.interpolate(torch.eye(point_count)[None], length, mode="linear", align_corners=True)[0]
    return weights.to(device, non_blocking=True)


def interpolate_control_points(control_points: np.ndarray, size: Sequence[int], device: torch.device) -> Tensor:
    """Interpolate (fields, *points) linearly to (fields, *size) on `device`. Axis by axis is faster than at once."""
    values = to_device(control_points.astype(np.float32, order="C"), device)
    for length in size:
        values = values.movedim(1, -1).contiguous() @ _get_interpolation_weights(values.shape[1], length, device)
    return values


class RandWarpedPatchd(BatchTransform):
    """Crop a patch that is rotated, scaled and elastically deformed, in one interpolation. It is 0 outside the scan.

    The patch lies anywhere, or contains the item's `point` if it has one. An item that is not `is_labeled` gains
    `weak`, the view for teachers.

    Args:
        keys: The image, which is interpolated linearly, then the arrays that are sampled by nearest neighbour.
        patch_size: The size of the patch.
        rotation: The largest angle about each axis, in degrees.
        mirror: The axes that are each flipped with probability 0.5. True means the first two.
        plain_weak: Whether `weak` is an unwarped crop at the same position. The item then gains `sampling_grid`
            (*patch_size, axes), the position in `weak` of each voxel of the patch.
        strength: Scales the zoom, the stretch and the elastic deformation.
    """

    def __init__(
        self,
        keys: KeysCollection,
        patch_size: Sequence[int],
        rotation: float,
        mirror: bool | Sequence[int] = False,
        plain_weak: bool = False,
        strength: float = 1.0,
    ) -> None:
        super().__init__(keys)
        self.patch_size = np.array(patch_size)
        self.rotation = math.radians(float(rotation))
        self.mirror_axes = list(mirror) if isinstance(mirror, Sequence) else [0, 1] * bool(mirror)
        self.plain_weak = plain_weak
        if isinstance(strength, bool | str) or not 0 <= strength <= MAX_STRENGTH:
            raise InputError(f"warp_strength: should be a number from 0 to {MAX_STRENGTH} (got {strength!r})")
        self.strength = strength
        axes = (np.linspace(1 - length, length - 1, CONTROL_POINT_COUNT) / 2 for length in patch_size)
        self._regular_points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(patch_size))
        # A thin patch tilts less about each axis, or most of it would leave the scan.
        planes = [np.delete(patch_size, axis) for axis in range(3)] if len(patch_size) == 3 else []
        self._angle_scales = [min(2 * plane.min() / plane.max(), 1) for plane in planes] or [0, 0, 1]

    def apply_batch(self, samples: Samples) -> None:
        image_key, patch = self.get_present_keys(samples)[0], self.patch_size
        sizes = samples.get_sizes(image_key)
        centres = self._sample_centres(sizes, [item.get("point") for item in samples.items])
        positions = centres[:, None] + self._sample_offsets(len(sizes))
        # Interpolated positions lie between the control points, so only their bounding box is read.
        starts = np.floor(positions.min(axis=1)).astype(int).clip(0, sizes - 1)
        box_size = (np.ceil(positions.max(axis=1)).astype(int).clip(starts, sizes - 1) + 1 - starts).max(axis=0)
        grid = self._create_grid(positions - starts[:, None], box_size, samples.device)

        unlabeled = np.flatnonzero([not item.get("is_labeled") for item in samples.items])
        if self.plain_weak and len(unlabeled):
            weak_starts = np.rint(centres - (patch - 1) / 2).astype(int)
            samples.set_stack("weak", *samples.crop(image_key, weak_starts, patch, unlabeled))
            in_weak = (positions - weak_starts[:, None])[unlabeled]
            samples.set_stack("sampling_grid", self._create_grid(in_weak, patch, samples.device), unlabeled)
        for key in self.get_present_keys(samples):
            values, indices, _ = samples.crop(key, starts, box_size)
            mode = "bilinear" if key == image_key else "nearest"
            warped = F.grid_sample(values.float(), samples.select_rows(grid, indices), mode, align_corners=False)
            samples.set_stack(key, warped.to(values.dtype), indices)
        if len(unlabeled) and not self.plain_weak:
            samples.set_stack(
                "weak", samples.select_rows(samples.get_stack(image_key).values, unlabeled).clone(), unlabeled
            )

    def _sample_centres(self, sizes: np.ndarray, points: Sequence[np.ndarray | None]) -> np.ndarray:
        """Return the voxel coordinates (samples, axes) of the patches' centres."""
        middles, limits = (sizes - 1) / 2, np.abs(sizes - self.patch_size) / 2 + MAX_OVERHANG * self.patch_size
        draws = self.R.uniform(-1, 1, sizes.shape)
        offsets = [
            draw * limit if point is None else point - middle + draw * MAX_POINT_OFFSET * self.patch_size
            for point, middle, limit, draw in zip(points, middles, limits, draws, strict=True)
        ]
        return middles + np.clip(offsets, -limits, limits)

    def _sample_offsets(self, count: int) -> np.ndarray:
        """Return the positions (count, control points, axes) of the control points, relative to the patch's centre."""
        dims, random = len(self.patch_size), self.R
        angles = random.uniform(-self.rotation, self.rotation, (count, 3)) * self._angle_scales
        zooms = random.uniform(-MAX_LOG_ZOOM, MAX_LOG_ZOOM, (count, 1))
        scales = np.exp(self.strength * (zooms + random.uniform(-MAX_LOG_STRETCH, MAX_LOG_STRETCH, (count, dims))))
        if self.mirror_axes:
            scales[:, self.mirror_axes] *= random.choice([-1, 1], (count, len(self.mirror_axes)))
        matrices = Rotation.from_rotvec(angles).as_matrix()[:, :dims, :dims] * scales[:, None]
        deviations = random.uniform(0, self.strength * MAX_DISPLACEMENT * self.patch_size.mean(), (count, 1, 1))
        displacements = deviations * random.standard_normal((count, *self._regular_points.shape))
        return (self._regular_points + displacements) @ matrices.mT

    def _create_grid(self, positions: np.ndarray, size: np.ndarray, device: torch.device) -> Tensor:
        """Return the grid for control points at `positions` in an image of `size`: from −1 to 1, last axis first."""
        count, _, dims = positions.shape
        fields = ((2 * positions + 1) / size - 1)[..., ::-1].mT.reshape(-1, *[CONTROL_POINT_COUNT] * dims)
        grid = interpolate_control_points(fields, self.patch_size.tolist(), device)
        return grid.unflatten(0, (count, dims)).movedim(1, -1)
