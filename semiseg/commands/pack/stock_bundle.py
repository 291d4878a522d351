"""Translating a bundle's inference config and weights into a bundle that needs only MONAI."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from monai.bundle import ConfigComponent, ConfigParser
from torch import Tensor

from common.base.errors import InputError
from common.base.escaping import escape_config_value
from common.base.hashing import compute_value_digest
from common.networks.standalone import Network
from common.settings import PredictionSettings
from semiseg.commands.pack import stock_steps
from semiseg.commands.pack.network_source import generate_network_source
from semiseg.commands.pack.privacy import Config, iterate_strings
from semiseg.commands.pack.stock_steps import Component
from semiseg.config.digest import PLANNED_STEPS

# The model zoo installs exactly these. They are the tested versions, and all have builds for its Python 3.11.
STOCK_VERSIONS = {
    "fire": "0.7.1",
    "monai": "1.6.2",
    "nibabel": "5.5.0",
    "numpy": "2.4.6",
    "pillow": "13.1.0",
    "pytorch-ignite": "0.5.5",
    "scikit-image": "0.26.0",
    "torch": "2.13.0",
}
TRANSLATIONS: dict[str, Callable[[PredictionSettings], list[Component]]] = {
    "semiseg.LoadScand": stock_steps.translate_loading,
    "ToDeviced": lambda _: [],
    "semiseg.ResampleScand": stock_steps.translate_resampling,
    "semiseg.NormalizeScand": stock_steps.translate_normalization,
    "semiseg.WindowInferer": stock_steps.translate_inferer,
    "semiseg.ToLabelValuesd": stock_steps.translate_argmax,
    "semiseg.KeepLargestd": stock_steps.translate_component_filter,
    "semiseg.ForMonaiLabeld": lambda _: [],
}
# The translations read the settings, so they hold only for steps with these arguments.
STANDARD_STEPS = [
    *PLANNED_STEPS,
    {"_target_": "semiseg.ToLabelValuesd", "label_values": "$@plan.label_values"},
    {"_target_": "semiseg.KeepLargestd", "enabled": "$@settings.largest_component"},
]
PIPELINE_KEYS = ("preprocessing", "inferer", "postprocessing")
# The arguments of the built-in architectures, other than the channel counts, which are also fields of the plan.
ARCHITECTURE_ARGUMENTS = ("spatial_dims", "width", "levels", "dropout")
# `monai.bundle.load` neither sets bundle_root nor makes the bundle importable. Only its workflow knows the directory.
BUNDLE_ROOT = (
    "$next((str(caller.config_root_path.parent) for caller in [entry.frame.f_locals.get('self') "
    "for entry in inspect.stack(0)] if isinstance(caller, monai.bundle.ConfigWorkflow)), '.')"
)
SCAN_FILES = "$sorted(glob.glob(os.path.join(glob.escape(str(@dataset_dir)), @scan_pattern)))"
# Each file of the first channel, with the files whose names have the other suffixes instead.
CHANNEL_FILES = (
    "$[[stem + suffix.strip() + extension for suffix in @channel_suffixes] "
    "for stem, found, extension in [path.rpartition(@channel_suffixes[0].strip()) for path in @scan_files] "
    "if found and extension.startswith('.')]"
)


@dataclass(frozen=True)
class StockBundle:
    """The parts of an inference-only pack.

    Args:
        config: The content of inference.json.
        scripts: The source of the network file, by its path.
        state: The state dict of the config's `network_def`.
        input_size: A spatial size that `network_def` accepts, with as many axes as a scan has.
        differences: The steps that have no exact stock equivalent.
    """

    config: Config
    scripts: dict[str, str]
    state: dict[str, Tensor]
    input_size: list[int]
    differences: list[str]


def translate_bundle(parser: ConfigParser) -> StockBundle:
    """Translate the inference config in `parser`, or raise `InputError` that names a step without an equivalent."""
    settings, model = parser.get_parsed_content("settings"), parser.get_parsed_content("network_def")
    plan = settings.plan
    if fields := sorted(plan.model_dump(exclude_defaults=True).keys() - stock_steps.TRANSLATED_PLAN_FIELDS):
        raise _create_error(f"the plan's {fields[0]}")
    if parser["network_def"].get("_target_") != "semiseg.build_model":
        raise _create_error("network_def")
    indices = model.active_member_indices
    built_in = [type(model.members[index]) for index in indices if plan.networks[index] != "custom"]
    source = generate_network_source([*built_in, Network])
    module = f"scripts.network_{compute_value_digest(source)[:8]}"  # Two packs can then be loaded in one process.
    arguments = {name: getattr(plan, name) for name in ARCHITECTURE_ARGUMENTS}
    arguments |= {"in_channels": plan.in_channels, "out_channels": plan.num_classes}
    members = [
        _copy_stock_component(parser, f"network_def#custom_networks#{plan.networks[:index].count('custom')}")
        if plan.networks[index] == "custom"
        else {"_target_": f"{module}.{type(model.members[index]).__name__}", **arguments}
        for index in indices
    ]
    for member in members:
        member["_requires_"] = "@import_path"
    network_def = {"_target_": f"{module}.Network", "members": members, "spatial_dims": plan.spatial_dims}
    config = _create_config(settings, network_def, *(_translate_steps(parser, key) for key in PIPELINE_KEYS))
    state = Network([model.members[index] for index in indices], plan.spatial_dims).state_dict()
    return StockBundle(
        config,
        {f"{module.replace('.', '/')}.py": source},
        {name: tensor.cpu().contiguous().clone() for name, tensor in state.items()},
        [*plan.patch_size, 1][: stock_steps.count_scan_axes(settings)],
        stock_steps.describe_differences(settings),
    )


def _create_error(step: str) -> InputError:
    return InputError(f"inference_only: {step} has no stock MONAI equivalent. Pack without inference_only.")


def _translate_steps(parser: ConfigParser, key: str) -> list[Component]:
    """Return the stock components for the `Compose`, or the single component, under `key`."""
    settings, steps = parser.get_parsed_content("settings"), []
    is_composed = isinstance(parser[key], dict) and isinstance(parser[key].get("transforms"), list)
    step_count = len(parser[key]["transforms"]) if is_composed else 0
    for step_id in [f"{key}#transforms#{index}" for index in range(step_count)] or [key]:
        step = parser[step_id]
        translate = TRANSLATIONS.get(step.get("_target_", "")) if isinstance(step, dict) else None
        if isinstance(step, dict) and ConfigComponent(step).is_disabled():
            continue
        if translate:
            _require_standard_arguments(step, step_id)
        steps += translate(settings) if translate else [_copy_stock_component(parser, step_id)]
    return steps


def _require_standard_arguments(step: Component, step_id: str) -> None:
    standard = next((entry for entry in STANDARD_STEPS if entry["_target_"] == step["_target_"]), {})
    if edited := [name for name, value in standard.items() if step.get(name) != value]:
        raise _create_error(f"the edited argument {step_id}#{edited[0]}")


def _copy_stock_component(parser: ConfigParser, component_id: str) -> Component:
    """Return the entry `component_id` with its references resolved, if it is MONAI's and has plain arguments."""
    entry = parser[component_id]
    if not (isinstance(entry, dict) and type(parser.get_parsed_content(component_id)).__module__.startswith("monai.")):
        raise _create_error(f"{component_id} ({entry.get('_target_') if isinstance(entry, dict) else entry})")
    component = {"_target_": entry["_target_"]}
    for name in (name for name in entry if name not in ConfigComponent.non_arg_keys):
        try:
            component[name] = json.loads(json.dumps(parser.get_parsed_content(f"{component_id}#{name}")))
        except TypeError as error:
            raise _create_error(f"the argument {component_id}#{name}") from error
        if any(escape_config_value(text) != text for text in iterate_strings(component[name])):
            raise _create_error(f"the argument {component_id}#{name}")  # MONAI would evaluate it.
    return component


def _create_config(
    settings: PredictionSettings,
    network_def: Component,
    preprocessing: list[Component],
    inferers: list[Component],
    postprocessing: list[Component],
) -> Config:
    plan = settings.plan
    config: dict[str, Any] = {
        "imports": ["$import glob", "$import inspect", "$import os", "$import sys"],
        "bundle_root": BUNDLE_ROOT,
        "import_path": "$sys.path.append(os.path.abspath(@bundle_root))",
        "dataset_dir": "$@bundle_root + '/scans'",
        "output_dir": "$@bundle_root + '/predictions'",
        "device": "$torch.device('cuda' if torch.cuda.is_available() else 'cpu')",
        "scan_pattern": "*.nii*" if stock_steps.count_scan_axes(settings) == 3 else "*.png",
        "scan_files": SCAN_FILES,
        "datalist": CHANNEL_FILES if plan.channel_names else "@scan_files",
    }
    if plan.channel_names:
        config["channel_suffixes"] = escape_config_value(list(plan.channel_names))
    # MONAI Label and MONAI Deploy run `postprocessing`, and expect class indices. Only files have the label values.
    writing: list[Component] = [
        {
            "_target_": "MapLabelValued",
            "keys": "pred",
            "orig_labels": list(range(plan.num_classes)),
            "target_labels": list(plan.label_values),
        },
        {
            "_target_": "SaveImaged",
            "keys": "pred",
            "output_dir": "@output_dir",
            "output_postfix": "seg",
            "output_dtype": "uint8" if max(plan.label_values) < 256 else "uint16",
            "separate_folder": False,
        },
    ]
    weights = "$@bundle_root + '/models/model.pt'"
    return config | {
        "network_def": network_def,
        "network": "$@network_def.to(@device)",
        "preprocessing": {
            "_target_": "Compose",
            "transforms": preprocessing + stock_steps.translate_resizing(settings),
        },
        "inferer": inferers[0],
        "postprocessing": {"_target_": "Compose", "transforms": postprocessing},
        "writing": {"_target_": "Compose", "transforms": writing},
        "dataset": {"_target_": "Dataset", "data": "$[{'image': x} for x in @datalist]", "transform": "@preprocessing"},
        "dataloader": {"_target_": "DataLoader", "dataset": "@dataset"},
        "handlers": [
            {
                "_target_": "CheckpointLoader",
                "load_path": weights,
                "load_dict": {"model": "@network"},
                "map_location": "@device",
            }
        ],
        "evaluator": {
            "_target_": "SupervisedEvaluator",
            "device": "@device",
            "val_data_loader": "@dataloader",
            "network": "@network",
            "inferer": "@inferer",
            "postprocessing": "$monai.transforms.Compose([@postprocessing, @writing])",
            "val_handlers": "@handlers",
        },
        "run": ["$@evaluator.run() if @datalist else sys.exit('No file in dataset_dir matches ' + @scan_pattern)"],
    }
