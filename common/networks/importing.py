"""Conversion of the state dicts that the programs of SSL4MIS, MCF and AD-MT save, whose layers have other names."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

from common.base.errors import InputError
from common.networks.ensemble import ARCHITECTURES
from common.networks.resvnet import BLOCKS_PER_STAGE
from common.networks.vnet import BLOCKS_PER_LEVEL
from common.schemas.plan import Plan

# The keys under which a training program stores the state dict beside that of its optimiser.
WRAPPER_KEYS = ("state_dict", "model", "net")
# The first parameter of each of the authors' classes.
ARCHITECTURE_BY_KEY = {
    "encoder.in_conv.conv_conv.0.weight": "unet",
    "block_one.conv.0.weight": "vnet",
    "resnet_encoder.conv1.weight": "resvnet",
}
# The layers of a `BasicBlock`, and their names in torchvision.
BASIC_BLOCK_LAYERS = {
    "first.conv": "conv1",
    "first.norm": "bn1",
    "second.0": "conv2",
    "second.1": "bn2",
    "shortcut.0": "downsample.0",
    "shortcut.1": "downsample.1",
}
VNET_BLOCKS = [f"block_{number}" for number in ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine")]

# The name of a layer here, and its name in the authors' class. A convolution directly precedes its batch norm.
type LayerNames = Iterator[tuple[str, str]]


def find_state_dict(stored: object) -> tuple[str, dict[str, Tensor]] | None:
    """Return the architecture and the state dict in the `stored` file content, or None if it has no known layout."""
    if not isinstance(stored, Mapping):
        return None
    content = next((stored[key] for key in WRAPPER_KEYS if isinstance(stored.get(key), Mapping)), stored)
    state = {str(key): value for key, value in content.items() if isinstance(value, Tensor)}
    consume_prefix_in_state_dict_if_present(state, "module.")  # From DataParallel or DistributedDataParallel.
    return next(((name, state) for key, name in ARCHITECTURE_BY_KEY.items() if key in state), None)


def convert_state_dict(architecture: str, source: Mapping[str, Tensor], plan: Plan) -> dict[str, Tensor]:
    """Return the state dict with which `architecture`, in evaluation mode, computes what `source` does.

    In 2D, it does so on transposed slices. Raise `InputError` unless `source` has exactly the tensors of that network,
    in the shapes of `plan`.
    """
    with torch.device("meta"):
        network = ARCHITECTURES[architecture](plan.spatial_dims, plan.in_channels, plan.num_classes, plan.width)
    unused, state, dropped_bias = dict(source), {}, None
    for name, source_name in LAYER_NAMES[architecture]():
        layer = network.get_submodule(name).state_dict()
        for key, expected in layer.items():
            source_key = f"{source_name}.{key}"
            if key == "num_batches_tracked":  # PyTorch before 0.4.1 does not store it.
                unused.setdefault(source_key, torch.tensor(0))
            if (tensor := unused.pop(source_key, None)) is None:
                raise InputError(f"it lacks {source_key}, so it is not the published {architecture} with batch norm")
            if tensor.shape != expected.shape:
                raise InputError(
                    f"{source_key} has the shape {list(tensor.shape)}, but a {plan.spatial_dims}D network with "
                    f"{plan.in_channels} channel(s), {plan.num_classes} classes and width {plan.width} needs "
                    f"{list(expected.shape)}. Use the bundle of the dataset that it was trained on"
                )
            # The authors read ACDC as (slice, row, column), and semiseg as (column, row, slice).
            tensor = (tensor.mT if tensor.ndim == 4 else tensor).detach().to(expected.dtype).contiguous()
            # Batch norm subtracts its running mean, so it absorbs the bias of the convolution before it.
            if key == "running_mean" and dropped_bias is not None:
                tensor = tensor - dropped_bias
            state[f"{name}.{key}"] = tensor
        dropped_bias = None if "bias" in layer else unused.pop(f"{source_name}.bias", None)
    if unused:
        raise InputError(
            f"it has {len(unused)} tensor(s) that the published {architecture} lacks, such as {min(unused)}"
        )
    return state


def _name_unit(name: str, sequence: str, index: int = 0) -> LayerNames:
    """Name a `ConvNormActivation`, which starts at `index` of the authors' `sequence`."""
    yield f"{name}.conv", f"{sequence}.{index}"
    yield f"{name}.norm", f"{sequence}.{index + 1}"


def _name_unet_layers() -> LayerNames:
    blocks = {"encoder.0": "encoder.in_conv"}
    for index in range(4):
        blocks[f"encoder.{index + 1}.1"] = f"encoder.down{index + 1}.maxpool_conv.1"
        blocks[f"decoder.{index}.block"] = f"decoder.up{index + 1}.conv"
        yield f"decoder.{index}.narrow", f"decoder.up{index + 1}.conv1x1"
    for name, source_name in blocks.items():
        yield from _name_unit(f"{name}.0", f"{source_name}.conv_conv", 0)
        yield from _name_unit(f"{name}.2", f"{source_name}.conv_conv", 4)
    yield "head", "decoder.out_conv"


def _name_vnet_decoder_layers() -> LayerNames:
    for index, unit_count in enumerate(BLOCKS_PER_LEVEL[-2::-1]):
        yield from _name_unit(f"decoder.ups.{index}", f"{VNET_BLOCKS[4 + index]}_up.conv")
        for unit in range(unit_count):
            yield from _name_unit(f"decoder.stages.{index}.{unit}", f"{VNET_BLOCKS[5 + index]}.conv", 3 * unit)
    yield "decoder.head.conv", "out_conv"


def _name_vnet_layers() -> LayerNames:
    yield from _name_unit("encoder.0", "block_one.conv")
    for level, unit_count in enumerate(BLOCKS_PER_LEVEL[1:], start=1):
        yield from _name_unit(f"encoder.{level}.0", f"{VNET_BLOCKS[level - 1]}_dw.conv")
        for unit in range(unit_count):
            yield from _name_unit(f"encoder.{level}.{unit + 1}", f"{VNET_BLOCKS[level]}.conv", 3 * unit)
    yield from _name_vnet_decoder_layers()


def _name_resvnet_layers() -> LayerNames:
    yield "encoder.0.conv", "resnet_encoder.conv1"
    yield "encoder.0.norm", "resnet_encoder.bn1"
    for level, block_count in enumerate(BLOCKS_PER_STAGE, start=1):
        for block in range(block_count):
            for name, source_name in BASIC_BLOCK_LAYERS.items():
                if block == 0 or not name.startswith("shortcut"):
                    yield f"encoder.{level}.{block}.{name}", f"resnet_encoder.layer{level}.{block}.{source_name}"
    yield from _name_vnet_decoder_layers()


LAYER_NAMES = {"unet": _name_unet_layers, "vnet": _name_vnet_layers, "resvnet": _name_resvnet_layers}
