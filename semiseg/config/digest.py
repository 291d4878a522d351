"""Checks and digests of an unresolved config: unknown keys, run identity and preprocessing."""

import difflib
import json
import re
from collections.abc import Iterable
from typing import Any

from monai.bundle import ConfigParser

from common.base.errors import InputError
from common.base.hashing import compute_value_digest
from common.base.validation import CONFIG_SYNTAX_PREFIXES
from common.schemas.results import EXECUTION_SETTINGS

# The keys that MONAI, MONAI Label or `read_settings` look up, so that nothing in a config need refer to them.
ENTRY_POINTS = {
    *("_meta_", "imports", "initialize", "run", "finalize", "recipes", "default_recipe"),
    *("use_click", "displayable_configs", "tracking_uri", "experiment_name", "run_name", "save_execute_config"),
}
# Keys that look like settings, but hold a `_target_`.
COMPONENT_KEYS = ("network", "network_def", "optimizer", "lr_schedule", "inferer", "dataset", "train", "validate")
# Keys that change no weight and no score, or that are accounted for by value.
NON_IDENTITY_KEYS = {"_meta_", "recipes", "default_recipe", "handlers", "train_handlers", "data", "max_epochs"}
PLAN_TRANSFORMS = ("semiseg.LoadScand", "ToDeviced", "semiseg.ResampleScand")
# The preprocessing that a plan describes in full.
PLANNED_STEPS = [
    {"_target_": "semiseg.NormalizeScand", "normalization": "$@plan.normalization", "window": "$@plan.intensity_window"}
]


def check_unknown_keys(config: dict[str, Any], setting_names: set[str], unused_method_fields: set[str]) -> None:
    """Raise `InputError` for each key of `config` that is not in `setting_names`, an entry point or referenced.

    Recipes may also contain `unused_method_fields`: the settings of the bundle's method, if another replaces it.
    """
    used = {"::".join(name.split("::")[:depth]) for name in _find_references(config) for depth in (1, 2)}
    errors = [
        _describe_unknown_key(key, setting_names) for key in config if key not in setting_names | ENTRY_POINTS | used
    ]
    for key in used.intersection(COMPONENT_KEYS):
        value = config.get(key)
        if isinstance(value, str | int | float) and not str(value).startswith(CONFIG_SYNTAX_PREFIXES):
            errors.append(f"{key}: is a component with a _target_, not a setting (got {value!r})")
    for section in ("train", "validate"):
        keys = config[section] if isinstance(config.get(section), dict) else {}
        unused = [key for key in keys if f"{section}::{key}" not in used]
        errors += [f"{section}#{_describe_unknown_key(key, keys.keys() - unused)}" for key in unused]
    recipes = config.get("recipes", {})
    if not isinstance(recipes, dict):
        raise InputError(f"recipes: should map each recipe's name to its settings (got {recipes!r})")
    for recipe, values in recipes.items():
        if not isinstance(values, dict):
            raise InputError(f"recipes#{recipe}: should hold settings, indented below its name (got {values!r})")
        unknown = [key for key in values if key not in setting_names | unused_method_fields]
        errors += [f"recipes#{recipe}#{_describe_unknown_key(key, setting_names)}" for key in unknown]
    if errors:
        raise InputError.from_messages("The config has unknown keys", errors)


def _find_references(node: object) -> list[str]:
    """Return the ids that `node` references with @ or %."""
    return re.findall(r"[@%](\w+(?:::\w+)*)", json.dumps(node, default=str))


def _describe_unknown_key(key: str, known: Iterable[str]) -> str:
    matches = difflib.get_close_matches(str(key), sorted(known), n=1)
    return f"{key}: did you mean {matches[0]}?" if matches else f"{key}: this config has no such setting"


def _remove_keys(node: Any, keys: set[str]) -> Any:
    if isinstance(node, dict):
        return {key: _remove_keys(value, keys) for key, value in node.items() if key not in keys}
    return [_remove_keys(value, keys) for value in node] if isinstance(node, list) else node


def get_component_configs(config: dict[str, Any], setting_names: set[str]) -> dict[str, object]:
    """Return `config` without `setting_names`, so that a changed transform or optimiser changes the run identity."""
    return _remove_keys({key: value for key, value in config.items() if key not in setting_names}, NON_IDENTITY_KEYS)


def get_preprocessing_config(parser: ConfigParser) -> list[object]:
    """Return the dataset's transforms, then every node that they reference transitively, except the settings."""
    node = parser.get("train#dataset#transform") or parser.get("dataset#transform")
    while isinstance(node, str) and node.startswith("@"):
        node = parser.get(node[1:])
    steps = node.get("transforms", [node]) if isinstance(node, dict) else node
    nodes, visited = list(steps) if isinstance(steps, list) else [steps], {"settings", "plan"}
    for referrer in nodes:
        for name in _find_references(referrer):
            if name not in visited:
                visited.add(name)
                nodes.append(parser.get(name))
    return nodes


def _exclude_targets(steps: list[object], targets: tuple[str, ...]) -> list[object]:
    return [step for step in steps if not (isinstance(step, dict) and step.get("_target_") in targets)]


def compute_custom_preprocessing_digest(steps: list[object]) -> str | None:
    """Return a digest of the `steps` that change intensities, or None if the plan describes them in full."""
    # Without the dictionary keys, because prediction has no label.
    steps = _remove_keys(_exclude_targets(steps, PLAN_TRANSFORMS), {"keys", "allow_missing_keys"})
    return None if steps == PLANNED_STEPS else compute_value_digest(steps)


def compute_preprocessing_digest(steps: list[object], values: dict[str, Any]) -> str:
    """Return the cache key of the preprocessing `steps`.

    If a custom step can read the settings, the key covers `values`, except execution settings that no step names.
    """
    custom_steps = _exclude_targets(steps, (*PLAN_TRANSFORMS, "semiseg.NormalizeScand"))
    if {"settings", "plan"}.isdisjoint(_find_references(custom_steps)):
        return compute_value_digest(steps)
    ignored = {name for name in EXECUTION_SETTINGS if f".{name}" not in str(custom_steps)}
    return compute_value_digest([steps, {name: value for name, value in values.items() if name not in ignored}])
