"""Selection of the device and the precision."""

from typing import Literal

import numpy as np
import torch
from pydantic import Field, ValidationInfo, field_validator
from torch import Tensor

from common.base.validation import StrictModel


def get_default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 instructions. Emulation is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def describe_device(device: torch.device) -> str:
    """Return the description of `device` that is reported with a timing."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name, bfloat16 = torch.cpu.get_capabilities()["cpu_name"], "with" if has_bfloat16(device) else "without"
    return f"{name}, {torch.get_num_threads()} thread(s), {bfloat16} bfloat16" + " and mps" * (device.type == "mps")


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16")


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`, without making the host wait for a GPU. On a CPU it is not copied."""
    tensor = torch.from_numpy(array)
    if device.type == "cpu":
        return tensor
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class DeviceOptions(StrictModel):
    """The device and the precision of a job. The defaults are the fastest that the machine supports."""

    device: torch.device = Field(default_factory=get_default_device, validate_default=True)
    precision: Literal["float32", "bfloat16"] = Field(default=None, validate_default=True)

    @field_validator("device", mode="before")
    @classmethod
    def _validate_device(cls, value: object) -> torch.device:
        try:
            device = torch.empty(0, device=str(value)).device
        except (RuntimeError, AssertionError, ImportError) as error:
            raise ValueError("is not a device of this machine, such as cpu or cuda:0") from error
        if device.type not in ("cpu", "cuda", "mps"):
            raise ValueError("should be cpu, mps or a cuda device")
        return device

    @field_validator("precision", mode="before")
    @classmethod
    def _choose_precision(cls, value: object, info: ValidationInfo) -> object:
        if value is not None:
            return value
        return "bfloat16" if "device" in info.data and has_bfloat16(info.data["device"]) else "float32"

    @property
    def float64_device(self) -> torch.device:
        """The device for metrics and MONAI's spatial transforms. They use float64, which Apple's GPUs lack."""
        return torch.device("cpu") if self.device.type == "mps" else self.device
