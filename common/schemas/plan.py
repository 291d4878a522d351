"""The plan: the settings that training and prediction must agree on, which are stored in the weights."""

import operator
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from common.base.validation import (
    FiniteFloat,
    Names,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ProperFraction,
    StrictModel,
)
from common.schemas.label_map import IGNORE_INDEX, MAX_LABEL_VALUE, LabelMap

Normalization = Literal["none", "zscore", "zscore_once", "minmax", "window"]
NetworkName = Literal["vnet", "resvnet", "unet", "light", "strided", "resnet18", "custom"]
LabelValue = Annotated[NonNegativeInt, Field(le=MAX_LABEL_VALUE)]

MAX_LEVELS = 5


def format_channel_suffixes(channels: int) -> tuple[str, ...]:
    """Return nnU-Net's file name suffixes for `channels` input channels."""
    return tuple(f"{index:04d}" for index in range(channels))


def format_default_class_name(value: int) -> str:
    """Return the name of the class with the label `value` when it has no other."""
    return f"class {value}"


class Plan(StrictModel):
    """The preprocessing, the network architectures and the classes of a model.

    Args:
        spacing: The target voxel spacing in millimetres. With None, a scan keeps its stored grid.
        coarsening: The downsampling factor, relative to `spacing` or else to the scan's voxels.
        orientation: The target axis codes, such as RAS. With None, a scan is not reoriented.
        ignore_identity_affine: Whether a scan with an identity affine is assumed to have `spacing` and `orientation`,
            as a scan without geometry is.
        intensity_window: The lower and upper bound to which intensities are clipped.
        normalization: The intensity normalisation.
        patching: Whether a patch is cropped from a scan, or the scan is resized to `patch_size`.
        patch_size: The size of a training patch.
        window_size: The size of the sliding window. The default is `patch_size`.
        window_stride: The stride of the sliding window.
        slice_smoothing: For a 2D network, the weight of each neighbouring slice in a slice's probabilities.
        networks: The architecture of each ensemble member.
        width: The number of feature channels at the first level.
        levels: The number of resolution levels.
        dropout: The dropout probability.
        in_channels: The number of input channels.
        channel_names: The file name suffix of each channel, if channels are stored in separate files.
        label_values: The label value of each class, starting with 0 for the background.
        class_names: The name of each foreground class.
        ignore_value: The label value of voxels that enter no loss and no metric.
    """

    spacing: tuple[PositiveFloat, ...] | None = None
    coarsening: Annotated[FiniteFloat, Field(ge=1)] = 1
    orientation: str | None = None
    # Serialised only if true, so that the settings of a run compare equal to those recorded without this field.
    ignore_identity_affine: bool = Field(default=False, exclude_if=operator.not_)
    intensity_window: tuple[FiniteFloat, FiniteFloat] | None = None
    normalization: Normalization
    patching: Literal["crop", "resize"] = "crop"
    patch_size: Annotated[tuple[PositiveInt, ...], Field(min_length=2, max_length=3)]
    window_size: tuple[PositiveInt, ...] | None = None
    window_stride: tuple[PositiveInt, ...] | None = None
    slice_smoothing: Annotated[FiniteFloat, Field(ge=0, le=1 / 3, exclude_if=operator.not_)] = 0
    networks: Annotated[tuple[NetworkName, ...], Field(min_length=1)]
    width: PositiveInt = 16
    levels: Annotated[PositiveInt, Field(ge=2, le=MAX_LEVELS)] = MAX_LEVELS
    dropout: ProperFraction = 0.5
    in_channels: PositiveInt = 1
    channel_names: Names | None = None
    label_values: Annotated[tuple[LabelValue, ...], Field(min_length=2, max_length=IGNORE_INDEX)] = (0, 1)
    class_names: Names | None = None
    ignore_value: LabelValue | None = None

    @property
    def spatial_dims(self) -> int:
        return len(self.patch_size)

    @property
    def window(self) -> tuple[int, ...]:
        """The input size of a network at inference."""
        return self.window_size or self.patch_size

    @property
    def num_classes(self) -> int:
        """The number of classes, with the background."""
        return len(self.label_values)

    @property
    def label_map(self) -> LabelMap:
        return LabelMap(self.label_values, self.class_names, self.ignore_value)

    @property
    def channel_suffixes(self) -> tuple[str, ...]:
        return self.channel_names or format_channel_suffixes(self.in_channels)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        patch, window, stride = list(self.patch_size), list(self.window), list(self.window_stride or ())
        multiple = 2 ** (self.levels - 1)
        for name, size in (("patch_size", patch), ("window_size", window)):
            if set(self.networks) != {"custom"} and any(length % multiple for length in size):
                raise ValueError(
                    f"{name}: with {self.levels} levels each axis is a multiple of {multiple} (got {size})"
                )
        if self.window_size and (len(window) != len(patch) or self.patching == "resize"):
            raise ValueError(f"window_size: needs a length for each axis of {patch}, and the patching 'crop'")
        if stride and (len(stride) != len(patch) or any(map(operator.gt, stride, window, strict=True))):
            raise ValueError(f"window_stride: needs a step for each axis, of at most {window} (got {stride})")
        if "resnet18" in self.networks and len(patch) != 2:
            raise ValueError(f"networks: resnet18 needs a 2D patch_size (got {patch})")
        if self.slice_smoothing and len(patch) != 2:
            raise ValueError(f"slice_smoothing: needs a 2D patch_size (got {patch})")
        if self.intensity_window and self.intensity_window[0] >= self.intensity_window[1]:
            raise ValueError(f"intensity_window: the lower value comes first (got {list(self.intensity_window)})")
        if self.label_values[0] != 0 or len(set(self.label_values)) < self.num_classes:
            raise ValueError(f"label_values: 0 comes first, and no value twice (got {list(self.label_values)})")
        if self.normalization == "window" and not self.intensity_window:
            raise ValueError("intensity_window: the normalization 'window' needs one")
        if self.spacing and len(self.spacing) != len(patch):
            raise ValueError(f"spacing: needs a value for each axis of {patch} (got {list(self.spacing)})")
        if self.orientation and sorted(self.orientation.translate(str.maketrans("LPI", "RAS"))) != sorted("RAS"):
            raise ValueError(f"orientation: names each axis's direction, as RAS or LPS do (got {self.orientation})")
        if self.class_names and len({name.casefold() for name in self.class_names}) != self.num_classes - 1:
            values, names = list(self.label_values[1:]), list(self.class_names)
            raise ValueError(f"class_names: needs one name each for {values} (got {names})")
        if len(self.channel_suffixes) != self.in_channels:
            raise ValueError(f"channel_names: needs {self.in_channels} names (got {list(self.channel_suffixes)})")
        if self.ignore_value in self.label_values:
            raise ValueError(f"ignore_value: {self.ignore_value} is one of the label_values too")
        return self


class PlanOptions(StrictModel):
    """The base of each option group that depends on the plan."""

    plan: Plan
