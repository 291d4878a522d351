"""Factories that configs name with `_target_`."""

import logging
from collections.abc import Sequence
from copy import deepcopy

from torch import nn

from common.base.errors import InputError
from common.networks.ensemble import ARCHITECTURES, Ensemble
from common.networks.layers import initialize_weights
from common.networks.pretrained import load_encoder_weights, read_encoder_weights
from common.networks.resnet import ResNet18Net
from common.settings import PredictionSettings, Settings, TrainingSettings

logger = logging.getLogger("semiseg")


def build_model(settings: Settings, custom_networks: Sequence[nn.Module] = ()) -> Ensemble:
    """Build the plan's networks as an ensemble, and load or initialise their weights.

    Args:
        settings: The settings, with the plan and any weights to load.
        custom_networks: One module for each `custom` entry of the plan's `networks`, in order. For a list of
            `weights` they are those of one file, and are copied for the others.
    """
    plan = settings.plan
    custom_networks = [
        *custom_networks,
        *(deepcopy(network) for _ in settings.weights_paths[1:] for network in custom_networks),
    ]
    if (actual := len(custom_networks)) != (expected := plan.networks.count("custom")):
        raise InputError(f"network_def#custom_networks: expected {expected} for networks {plan.networks}, got {actual}")
    custom_iterator = iter(custom_networks)
    shape = (plan.spatial_dims, plan.in_channels, plan.num_classes, plan.width, plan.levels, plan.dropout)
    members = [next(custom_iterator) if name == "custom" else ARCHITECTURES[name](*shape) for name in plan.networks]
    model = Ensemble(members, settings.subnet_indices if isinstance(settings, PredictionSettings) else None)
    if settings.model and not (isinstance(settings, TrainingSettings) and settings.replace_layers):
        model.load_state_dict(settings.model.state)
    elif isinstance(settings, TrainingSettings):
        for name, member in zip(plan.networks, members, strict=True):
            if name != "custom":  # A custom network may be pretrained.
                initialize_weights(member, settings.initialization)
            if isinstance(member, ResNet18Net) and settings.encoder_weights and not settings.model:
                load_encoder_weights(member, read_encoder_weights(settings.encoder_weights))
        if settings.model:
            replaced = model.load_matching_layers(settings.model.state)
            logger.info(
                "Layers that do not fit the weights, and are initialised anew: %s.", ", ".join(replaced) or "none"
            )
    return model


def by_recipe[Component](recipe: str, paper: Component, fast: Component, **misplaced: object) -> Component:
    """Select the form of a component for a recipe.

    Args:
        recipe: The name of the recipe.
        paper: The form for every recipe but `fast`. For a user-defined recipe, the choice is logged.
        fast: The form for the recipe `fast`.
        **misplaced: Overrides that belong inside `paper` or `fast`. Any raises `InputError`.
    """
    for key in misplaced:
        raise InputError(f"{key}: this component has one form for each recipe. Set paper#{key} or fast#{key} in it.")
    if recipe not in ("paper", "fast", "demo"):
        logger.info("Recipe %s uses the paper form of %s.", recipe, type(paper).__name__)
    return fast if recipe == "fast" else paper
