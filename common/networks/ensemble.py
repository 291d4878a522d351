"""A model: one or more networks whose probabilities are averaged."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from common.base.errors import InputError
from common.networks.light import LightNet, StridedNet
from common.networks.resnet import ResNet18Net
from common.networks.resvnet import ResVNet
from common.networks.unet import UNet
from common.networks.vnet import VNet

# The only networks that a plan can name. Weights never name code to import.
ARCHITECTURES = {
    "vnet": VNet,
    "resvnet": ResVNet,
    "unet": UNet,
    "light": LightNet,
    "strided": StridedNet,
    "resnet18": ResNet18Net,
}


class Ensemble(nn.Module):
    """Maps images to the mean softmax output of `members`, or of those at the indices `only`."""

    def __init__(self, members: Sequence[nn.Module], only: Sequence[int] | None = None) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.active_member_indices = list(range(len(members)) if only is None else only)

    def forward(self, image: Tensor) -> Tensor:
        probabilities: list[Tensor] = []
        for index, member in enumerate(self.members):
            if index in self.active_member_indices:
                output = member(image)
                probabilities.append(
                    (output if isinstance(output, Tensor) else get_logits(output)).float().softmax(dim=1)
                )
        total = probabilities[0]
        for member_probabilities in probabilities[1:]:
            total = total + member_probabilities
        return total / len(probabilities) if len(probabilities) > 1 else total

    def list_pretrained_parameters(self) -> list[nn.Parameter]:
        """Return the parameters of the encoders that can start from `encoder_weights`."""
        encoders = [member.encoder for member in self.members if isinstance(member, ResNet18Net)]
        return [parameter for encoder in encoders for parameter in encoder.parameters()]

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Load strictly regardless of `strict`, because an uninitialised network still predicts plausible masks."""
        try:
            return super().load_state_dict(state_dict, strict=True, assign=assign)
        except RuntimeError as error:
            first_error = str(error).splitlines()[1].strip()[:200]
            raise InputError(f"weights: the tensors do not fit the network. {first_error}") from error

    def load_matching_layers(self, state_dict: Mapping[str, Tensor]) -> list[str]:
        """Load `state_dict`, except the layers whose shapes differ from it, and return the names of those."""
        current = self.state_dict()
        mismatched = [name for name in current if name in state_dict and current[name].shape != state_dict[name].shape]
        layers = list(dict.fromkeys(name.rpartition(".")[0] for name in mismatched))
        self.load_state_dict(
            {**state_dict, **{name: current[name] for name in current if name.rpartition(".")[0] in layers}}
        )
        return layers


def get_logits(output: Any) -> Tensor:
    """Return the logits in a network's `output`: a tensor, or the first element of a tuple, list or dictionary.

    In a dictionary, the keys "logits" and "out" take precedence over the order.
    """
    if isinstance(output, dict):
        return output[next(key for key in ("logits", "out", *output) if key in output)]
    return output[0] if isinstance(output, tuple | list) else output
