"""Resolution of a config's values into typed settings, by order of precedence."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from pydoc import locate
from typing import Any, cast

from monai.bundle import ConfigParser

from common.base.errors import InputError
from common.base.validation import PositiveInt, UserPath
from common.data.cache import CacheOptions
from common.runtime import distributed
from common.runtime.merging import load_ensemble
from common.runtime.serialization import MissingPlanError, Weights, WeightsOptions
from common.schemas.bundle_paths import INSTALLED_WEIGHTS
from common.schemas.plan import Plan
from common.settings import Settings, TrainingSettings
from common.training.options import TrainerOptions
from semiseg.config.digest import (
    check_unknown_keys,
    compute_custom_preprocessing_digest,
    compute_preprocessing_digest,
    get_component_configs,
    get_preprocessing_config,
)
from semiseg.config.imported_weights import import_checkpoints
from semiseg.config.split_policy import load_split_policy
from semiseg.config.stored_plan import ADOPTED_FIELDS, adopt_classes_and_channels, resolve_stored_plan

DERIVED_FIELDS = {"plan", "ranks", "model", "components", "preprocessing_digest", "custom_preprocessing"}
PATH_SETTINGS = (
    *("bundle_root", "dataset_dir", "output_dir", "cache_dir", "corrections_dir"),
    *("weights", "encoder_weights"),
)
ITERATIONS_PER_EPOCH = 10


class _BootstrapSettings(WeightsOptions):
    """The values that must be known before the others can be resolved."""

    bundle_root: UserPath
    output_dir: UserPath | None = None
    max_epochs: PositiveInt | None = None
    replace_layers: bool = False


def resolve_settings(
    parser: ConfigParser, bundle_root: Path, schema: str, overrides: Mapping[str, Any] = {}
) -> Settings:
    """Validate the settings of a config.

    A value comes from `overrides` or the top level of the config; else, for the plan, from the weights; else from
    the recipe; else from the default recipe; else from the settings class.

    Args:
        parser: The config.
        bundle_root: The bundle's directory, unless the config sets another.
        schema: The import path of the settings class.
        overrides: Values that replace those of the config.
    """
    if not parser.ref_resolver.is_resolved():
        parser.parse()  # Expands macros and normalises ids.
    settings_class = cast(type[Settings], locate(schema))
    is_training, unused_method_fields = issubclass(settings_class, TrainingSettings), set[str]()
    if is_training:
        settings_class, unused_method_fields = _find_trainer_settings(parser, settings_class)
    names = (settings_class.model_fields.keys() - DERIVED_FIELDS) | Plan.model_fields.keys()
    check_unknown_keys(parser.get(), names, unused_method_fields)
    config_names = names & parser.get().keys()
    explicit = {name: value for name in config_names if not is_null(value := parser.get_parsed_content(name))}
    explicit |= {name: value for name, value in overrides.items() if name in names}
    max_epochs = parser.get("train#trainer#max_epochs")
    early_values = {"bundle_root": bundle_root} | {
        name: explicit[name] for name in ("bundle_root", "weights", "output_dir", "replace_layers") if name in explicit
    }
    bootstrap = _BootstrapSettings.validate_values(early_values | {"max_epochs": max_epochs})
    if is_training:
        explicit = load_split_policy(explicit.get("split")).get_defaults(bootstrap.bundle_root) | explicit
    default_weights = explicit.get("weights") if is_training else bootstrap.bundle_root / INSTALLED_WEIGHTS
    weights = bootstrap.weights_paths or ((default_weights,) if default_weights else ())
    try:
        model = load_ensemble(weights) if weights else None
    except MissingPlanError:  # MCF's program saves one model as two files, so training accepts several of these.
        excluded = ADOPTED_FIELDS if bootstrap.replace_layers else ()
        stored_values = {name: value for name, value in explicit.items() if name not in excluded}
        model = import_checkpoints(weights, bootstrap.bundle_root, stored_values)
    else:
        if is_training and len(weights) > 1:
            raise InputError(
                f"weights: training starts from one file, not from an ensemble (got {len(weights)} files)."
            )
    if bootstrap.max_epochs and is_training:
        explicit.setdefault("max_iterations", bootstrap.max_epochs * ITERATIONS_PER_EPOCH)
    recipe = _select_recipe_values(parser, explicit, model) if is_training else {}
    recipe = {name: value for name, value in recipe.items() if name not in unused_method_fields}
    preprocessing = get_preprocessing_config(parser)
    custom_preprocessing = compute_custom_preprocessing_digest(preprocessing)
    if model and model.provenance.custom_preprocessing != custom_preprocessing:
        raise InputError(
            "preprocessing: this config's transforms differ from those that the weights were trained with. "
            "Use the same transforms for training, evaluation and prediction."
        )

    values = model.provenance.model_dump(include={"protocol", "largest_component"}) if model else {}
    values |= recipe | explicit | {"bundle_root": bootstrap.bundle_root, "weights": weights or None}
    plan_values = {name: values.pop(name) for name in Plan.model_fields if name in values}
    if model:
        if bootstrap.replace_layers:
            model = adopt_classes_and_channels(model, explicit, recipe)
            recipe |= {name: getattr(model.plan, name) for name in ADOPTED_FIELDS}
        is_in_bundle = Path(weights[0]).resolve().is_relative_to(bootstrap.bundle_root.resolve())
        # Overrides adapt a benchmark bundle to other data, and may have trained the weights in any bundle.
        is_strict = not is_in_bundle and "demo" not in parser.get("recipes", {})
        plan = resolve_stored_plan(model, explicit, recipe, is_strict, bootstrap.output_dir)
    elif bootstrap.replace_layers:
        raise InputError("replace_layers: applies to the weights that training starts from. Set weights too.")
    else:
        plan = Plan.validate_values(plan_values)
    derived = {
        "model": model,
        "ranks": distributed.get_world_size(),
        "plan": plan,
        "components": get_component_configs(parser.get(), names),
        "custom_preprocessing": custom_preprocessing,
    }
    if issubclass(settings_class, CacheOptions):
        derived["preprocessing_digest"] = compute_preprocessing_digest(preprocessing, values | plan.model_dump())
    return settings_class.validate_values(values | derived)


def _find_trainer_settings(parser: ConfigParser, bundle_class: type[Settings]) -> tuple[type[Settings], set[str]]:
    """Return the settings class of the config's trainer, and the fields of `bundle_class` that it does not use."""
    target = parser.get("train#trainer#_target_")
    declared_class = getattr(locate(target) if isinstance(target, str) else target, "settings_class", None)
    if declared_class is None:
        raise InputError(
            f"train#trainer#_target_: {target} is not an importable subclass of semiseg.SemiSupervisedTrainer."
        )
    settings_class = TrainingSettings if declared_class is TrainerOptions else declared_class
    method_fields = bundle_class.model_fields.keys() - TrainingSettings.model_fields.keys()
    return settings_class, set() if issubclass(settings_class, bundle_class) else method_fields


def convert_path_settings(settings: Mapping[str, object]) -> dict[str, object]:
    """Return `settings` with each path as a `Path`. MONAI evaluates a string that begins with $, @ or %."""

    def convert_value(value: object) -> object:
        if isinstance(value, list | tuple):
            return list(map(convert_value, value))
        return Path(value) if isinstance(value, str | PathLike) and value not in ("", "null") else value

    return {name: convert_value(value) if name in PATH_SETTINGS else value for name, value in settings.items()}


def is_null(value: object) -> bool:
    """Return whether `value` means that a setting is unset. On a command line, null is a string."""
    return value is None or (isinstance(value, str) and value == "null")


def _select_recipe_values(parser: ConfigParser, explicit: dict[str, Any], model: Weights | None) -> dict[str, Any]:
    """Return the values of the selected recipe.

    Fine-tuning defaults to the recipe that trained `model`, or else to the one most similar to its plan. A recipe
    with other patching would train on patches unlike those that the weights predict on.
    """
    declared, default = parser.get_parsed_content("recipes", default={}), parser.get("default_recipe")
    if not isinstance(default, str) or default not in declared:
        raise InputError(f"default_recipe: should be one of the recipes {list(declared)} (got {default!r})")
    recipes = {name: declared[default] | declared[name] for name in (default, *declared)}

    def match_model(name: str) -> tuple[bool, bool, bool]:
        if model is None:
            return True, True, True
        return (
            recipes[name].get("patching", "crop") == model.plan.patching,
            name == model.provenance.recipe,
            recipes[name].get("networks") == list(model.plan.networks),
        )

    closest = max((name for name in recipes if name != "demo"), key=match_model, default=default)
    has_data = "dataset_dir" in explicit or parser.get("train#dataset#data") is not None
    name = explicit.get("recipe", closest if has_data or "demo" not in recipes else "demo")
    if not isinstance(name, str) or name not in recipes:
        raise InputError(f"recipe: should be one of {', '.join(recipes)} (got {name!r})")
    if name != "demo" and not has_data:
        raise InputError(f"dataset_dir: the recipe '{name}' needs data. Only a shipped bundle's demo runs without.")
    if match_model(closest)[0] and not match_model(name)[0]:
        raise InputError(f"recipe: '{name}' has different patching from the weights' plan. Use '{closest}'.")
    values = recipes[name] | {"recipe": name}
    if "max_iterations" in explicit or "max_minutes" in explicit:
        values |= {"max_iterations": None, "max_minutes": None}
    return values
