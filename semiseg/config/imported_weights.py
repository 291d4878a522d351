"""Weights from the checkpoints of other programs. They hold no plan, so the bundle's `paper` recipe supplies it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor

from common.base.errors import InputError
from common.networks.importing import convert_state_dict, find_state_dict
from common.runtime.serialization import Weights, load_torch_file, require_weights_file
from common.schemas.bundle_paths import TRAIN_CONFIG
from common.schemas.plan import Plan
from common.schemas.provenance import Provenance


def import_checkpoints(paths: Sequence[Path], bundle_root: Path, explicit: Mapping[str, Any]) -> Weights:
    """Return one model with a network from each of `paths`, such as the two files of MCF.

    Args:
        paths: Checkpoints that the program of SSL4MIS, MCF or AD-MT saved.
        bundle_root: A benchmark bundle.
        explicit: Settings that override its `paper` recipe.
    """
    sources = list(map(_read_checkpoint, paths))
    recipe = _read_paper_recipe(bundle_root, paths[0])
    values = recipe | dict(explicit) | {"networks": [architecture for architecture, _ in sources]}
    plan = Plan.validate_values({name: value for name, value in values.items() if name in Plan.model_fields})
    state: dict[str, Tensor] = {}
    for index, (path, (architecture, source)) in enumerate(zip(paths, sources, strict=True)):
        try:
            converted = convert_state_dict(architecture, source, plan)
        except InputError as error:
            raise InputError(f"weights: {path} cannot be imported: {error}.") from None
        state |= {f"members.{index}.{name}": tensor for name, tensor in converted.items()}
    provenance = Provenance.validate_values(
        {name: recipe.get(name) for name in ("protocol", "largest_component")}
        | dict.fromkeys(("learnt_from", "seen_unlabeled", "chosen_on"), ())
        | dict.fromkeys(("started_from", "custom_preprocessing"))
        | {"iteration": 0, "recipe": "paper", "has_unknown_cases": True}
    )
    return Weights(state, plan, provenance)


def _read_checkpoint(path: Path) -> tuple[str, dict[str, Tensor]]:
    require_weights_file(path)
    stored = load_torch_file(path)
    if found := find_state_dict(stored):
        return found
    if Weights.has_plan(stored):
        raise InputError(f"weights: {path} is from semiseg, and cannot be in one list with files that hold no plan.")
    raise InputError(
        f"weights: {path} holds no plan, so semiseg did not write it. Nor is it a state dict of the U-Net or V-Net "
        "of SSL4MIS or AD-MT, or of a subnet of MCF."
    )


def _read_paper_recipe(bundle_root: Path, checkpoint_path: Path) -> dict[str, Any]:
    config_path = bundle_root / TRAIN_CONFIG
    config = yaml.safe_load(config_path.read_bytes()) if config_path.is_file() else {}
    if not (recipe := config.get("recipes", {}).get("paper")):
        raise InputError(
            f"weights: {checkpoint_path} is from another program and holds no plan, and {bundle_root} has no `paper` "
            "recipe to supply one. Use it in the benchmark bundle of its dataset, such as admt_acdc or mcf_la."
        )
    return dict(recipe)
