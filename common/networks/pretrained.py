"""Initialising the encoder of a `ResNet18Net` from a classifier in the layout of timm and torchvision."""

import re
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import torch
from pydantic import BeforeValidator
from torch import Tensor, nn

from common.base.errors import InputError
from common.base.validation import parse_path
from common.networks.importing import BASIC_BLOCK_LAYERS
from common.networks.resnet import ResNet18Net

RECOMMENDED_ENCODER_WEIGHTS = "timm/resnet18.a1_in1k"
FILE_SUFFIX, HUB_FILENAME = ".safetensors", "model.safetensors"
HUB_NAME_PATTERN = r"\w[\w.-]*/\w[\w.-]*"
STEM_LAYERS = {"0.conv": "conv1", "0.norm": "bn1"}


def is_hub_name(source: object) -> bool:
    """Return whether `source` names a model on the Hugging Face Hub, and neither a weights file nor a directory."""
    name = Path(str(source)).as_posix()
    is_local = name.endswith((FILE_SUFFIX, ".pt", ".pth", ".bin")) or Path(name).exists()
    return not is_local and bool(re.fullmatch(HUB_NAME_PATTERN, name, re.ASCII))


def _parse_source(source: object) -> str:
    if is_hub_name(source):
        return Path(str(source)).as_posix()
    if not str(source).endswith(FILE_SUFFIX):
        raise ValueError(f"should be a {FILE_SUFFIX} file, or a name such as {RECOMMENDED_ENCODER_WEIGHTS}")
    return str(parse_path(source))


EncoderSource = Annotated[str, BeforeValidator(_parse_source)]


def read_encoder_weights(source: str) -> dict[str, Tensor]:
    """Return the tensors of the `EncoderSource` `source`. The Hub's client downloads a model once, and caches it."""
    if not (find_spec("safetensors") and find_spec("huggingface_hub")):
        raise InputError("encoder_weights: this needs more packages. Run: pip install huggingface_hub safetensors")
    from huggingface_hub import errors, hf_hub_download
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    is_remote = is_hub_name(source)
    try:
        return load_file(hf_hub_download(source, HUB_FILENAME) if is_remote else source)
    except (OSError, SafetensorError, errors.EntryNotFoundError, errors.HFValidationError) as error:
        advice = f"\nWithout a connection, copy its {HUB_FILENAME} to this machine and give that path." * is_remote
        raise InputError(f"encoder_weights: {source} cannot be read: {str(error).splitlines()[0]}{advice}") from error


def load_encoder_weights(network: ResNet18Net, source: Mapping[str, Tensor]) -> None:
    """Make the encoder of `network` compute the features of `source`, the state dict of a ResNet-18 for RGB images."""
    if "layer1.2.conv1.weight" in source:
        raise InputError("encoder_weights: expected a ResNet-18, but this ResNet is deeper.")
    state = {}
    for key, expected in network.encoder.state_dict().items():
        source_key = _get_source_key(key)
        if (tensor := source.get(source_key)) is not None and tensor.ndim == 4:
            tensor = tensor.mT  # Classifiers read an image as (row, column), and semiseg as (column, row).
            if source_key == "conv1.weight" and (channel_count := expected.shape[1]) != tensor.shape[1]:
                # Equal channels then give the response to a grey image.
                tensor = tensor.sum(1, keepdim=True).repeat(1, channel_count, 1, 1) / channel_count
        if tensor is None or tensor.shape != expected.shape:
            raise InputError(f"encoder_weights: expected a ResNet-18, with {source_key} of {list(expected.shape)}.")
        state[key] = tensor
    network.encoder.load_state_dict(state)
    _rescale_kernels(network.encoder)


@torch.no_grad()
def _rescale_kernels(encoder: nn.Module) -> None:
    """Give each kernel Kaiming's variance, and compensate in its batch norm, so one learning rate suits any source."""
    convolutions = [module for module in encoder.modules() if isinstance(module, nn.Conv2d)]
    norms = [module for module in encoder.modules() if isinstance(module, nn.BatchNorm2d)]
    for convolution, norm in zip(convolutions, norms, strict=True):
        scale = (2 / convolution.weight.square().sum((1, 2, 3)).mean()).sqrt()
        convolution.weight *= scale
        norm.get_buffer("running_mean").mul_(scale)
        norm.get_buffer("running_var").add_(norm.eps).mul_(scale**2).sub_(norm.eps).clamp_(min=0)


def _get_source_key(key: str) -> str:
    """Return the classifier's name for the tensor `key` of `ResNet18Net.encoder`."""
    layer, _, tensor_name = key.rpartition(".")
    if layer in STEM_LAYERS:
        return f"{STEM_LAYERS[layer]}.{tensor_name}"
    stage, position, block_layer = layer.split(".", 2)  # Position 0 is the pooling.
    return f"layer{stage}.{int(position) - 1}.{BASIC_BLOCK_LAYERS[block_layer]}.{tensor_name}"
