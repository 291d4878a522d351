"""Planning a bundle for a dataset, which `new`, `segment`, `benchmark` and the server share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from common.base.errors import InputError
from common.base.resources import get_memory_limit
from common.base.validation import Names, PositiveFloat, StrictModel
from common.datasets.case import Split
from common.datasets.index import DatasetIndex
from common.datasets.planner import DEFAULT_MINUTES, PlanProposal, create_plan
from common.datasets.splitting import SplitOptions, split_cases
from common.datasets.statistics import CaseStatistics, analyze_cases, find_classes, find_inconsistencies
from common.networks.pretrained import EncoderSource, load_encoder_weights, read_encoder_weights
from common.networks.resnet import ResNet18Net
from common.schemas.plan import Plan, format_default_class_name
from semiseg.bundle.rendering import (
    Values,
    get_method_values,
    merge_values,
    read_value_table,
    render_bundle,
    write_new_bundle,
)
from semiseg.methods.registry import Method, get_method

DEFAULT_METHOD = "admt"
SMALL_PATCH_VOXELS = 64**3


class PlanningOptions(StrictModel):
    """The arguments of `new` that planning reads, besides those of the split."""

    classes: Names = ()
    max_minutes: PositiveFloat = DEFAULT_MINUTES
    encoder_weights: EncoderSource | None = None

    @classmethod
    def select_from(cls, settings: Mapping[str, object]) -> Self:
        """Create the options from those `settings` that name one."""
        return cls.validate_values({name: settings[name] for name in settings.keys() & cls.model_fields.keys()})

    @property
    def class_names(self) -> list[str]:
        """The names of the foreground classes."""
        has_background = bool(self.classes) and self.classes[0].casefold() == "background"
        return list(self.classes[has_background:])


@dataclass(frozen=True)
class DatasetPlan:
    """The result of planning, which is the same for every method. `classes` has each label value's name, if any."""

    proposal: PlanProposal
    split_options: SplitOptions
    split: Split
    statistics: list[CaseStatistics]
    classes: dict[int, str | None]

    def write_bundle(self, directory: Path, method: str) -> None:
        """Write the bundle of the registered `method` to the new or empty `directory`."""
        values = create_bundle_values(method, self.proposal, self.split_options, self.statistics)
        write_new_bundle(directory, render_bundle(values))

    def describe_choices(self) -> list[str]:
        return [f"{name}: {value}  ({self.proposal.reasons[name]})" for name, value in self.proposal.values.items()]


def plan_dataset(index: DatasetIndex, options: PlanningOptions, split_values: Mapping[str, object]) -> DatasetPlan:
    """Plan for the training cases of `index`. `split_values` are the values of `SplitOptions` that the user gave."""
    split_options, split = choose_split(index, split_values)
    statistics = _analyze_split(split, index)
    named_values = find_classes(statistics, index.class_names)

    training_names = {case.name for case in split.labeled + split.unlabeled}
    training_statistics = [entry for entry in statistics if entry.case.name in training_names]
    if not any(entry.structures for entry in training_statistics):
        raise InputError("dataset_dir: every training label is empty, so there is nothing to learn.")
    proposal = create_plan_for_host(training_statistics, options.max_minutes, index.is_ct)
    _choose_classes(proposal, named_values, options.class_names, any(entry.names for entry in statistics))
    if options.encoder_weights:
        _propose_encoder(proposal, options.encoder_weights)
    if index.ignore_value is not None:
        proposal.propose("ignore_value", index.ignore_value, "as in dataset.json. It enters no loss and no score")
    if index.channel_names:
        proposal.propose("channel_names", list(index.channel_names), "the suffixes of the channels' file names")
    return DatasetPlan(proposal, split_options, split, statistics, named_values)


def _propose_encoder(proposal: PlanProposal, source: str) -> None:
    if len(proposal.values["patch_size"]) != 2:
        raise InputError(
            "encoder_weights: a ResNet-18 is 2D, but these scans have thin slices and get a 3D plan. Omit it."
        )
    # So that a wrong file leaves no bundle, and a compute node without a connection finds the download in the cache.
    load_encoder_weights(ResNet18Net(), read_encoder_weights(source))
    proposal.propose("encoder_weights", source, "as you gave it. The first network is a resnet18")


def create_plan_for_host(
    statistics: Sequence[CaseStatistics], minutes: float = DEFAULT_MINUTES, is_ct: bool | None = None
) -> PlanProposal:
    """Plan `minutes` of training on this machine, from the `statistics` of the training cases.

    `is_ct` is the modality that the dataset declares, or None to infer it from the intensities.
    """
    has_gpu = torch.cuda.is_available()
    memory_bytes = torch.cuda.mem_get_info()[1] if has_gpu else get_memory_limit()
    return create_plan(statistics, memory_bytes, has_gpu, minutes, is_ct)


def choose_split(index: DatasetIndex, requested: Mapping[str, object]) -> tuple[SplitOptions, Split]:
    """By default, a complete published dataset keeps its split, and any other dataset is split by patient."""
    split_options = SplitOptions.validate_values({"split": "patients", **requested})
    has_holdout = "split" in requested or split_options.validation_cases or split_options.test_cases
    if index.benchmark_dataset and not has_holdout:
        standard_options = split_options.model_copy(update={"split": "standard"})
        if index.benchmark_dataset.has_lists():
            return standard_options, split_cases(index, standard_options)
    return split_options, split_cases(index, split_options)


def _analyze_split(split: Split, index: DatasetIndex) -> list[CaseStatistics]:
    statistics, errors = [], list(split.errors)
    for result in analyze_cases([case for cases in split.subsets.values() for case in cases], index.ignore_value):
        if isinstance(result, InputError):
            errors.append(str(result))
        else:
            statistics.append(result[0])
    if errors := errors + find_inconsistencies(statistics):
        raise InputError.from_messages("dataset_dir: these scans cannot be used", errors)
    return statistics


def _choose_classes(
    proposal: PlanProposal, named_values: dict[int, str | None], names: Sequence[str], is_named_in_files: bool
) -> None:
    if names and len(names) != len(named_values):
        values = list(named_values)
        raise InputError(f"classes: the labels have the values {values}, so give {len(values)} name(s) (got {names})")
    file_names = [name or format_default_class_name(value) for value, name in named_values.items()]
    if names and is_named_in_files and {name.casefold() for name in names} != {name.casefold() for name in file_names}:
        raise InputError(f"classes: the files name their structures {file_names}, so omit classes (got {list(names)})")
    proposal.propose("label_values", [0, *named_values], "as in the labels. Predictions have the same")
    if names and not is_named_in_files:
        proposal.propose("class_names", list(names), "as you gave them")
    elif any(named_values.values()):
        proposal.propose("class_names", file_names, "as in the files")


def create_bundle_values(
    method_name: str, proposal: PlanProposal, split_options: SplitOptions, statistics: Sequence[CaseStatistics]
) -> Values:
    """Return validated template values from the `proposal`, the `split_options` and the cases' `statistics`."""
    table, method, chosen = read_value_table(), get_method(method_name), proposal.values
    plan = {name: value for name, value in chosen.items() if name in Plan.model_fields}
    class_names = chosen.get("class_names") or map(format_default_class_name, chosen["label_values"][1:])
    planned = {
        "data": split_options.model_dump(mode="json", exclude_defaults=True)
        | {"split": split_options.split, "unit": "mm" if all(entry.spacing_mm for entry in statistics) else "voxel"},
        "training": {name: value for name, value in chosen.items() if name not in (*plan, "warp_strength")},
        "warp_strength": chosen.get("warp_strength", 1),  # Not a setting, because benchmark bundles lack it.
        "plan": plan,
        "classes": ["background", *class_names],
        "modality": "CT" if chosen["normalization"] == "window" else "n/a",
        "reasons": proposal.reasons,
    }
    fast = merge_values(table["fast"], method.fast, _select_overrides(method, chosen))
    values = merge_values(get_method_values(table, method), table["user_data"], fast, planned)
    if "encoder_weights" in chosen:
        values["plan"]["networks"] = ["resnet18", *values["plan"]["networks"][1:]]
    Plan.validate_values(values["plan"])
    return values


def _select_overrides(method: Method, chosen: Mapping[str, Any]) -> Values:
    """Return the values of `method` for the `chosen` patch. A volume is small if one window covers much of it."""
    if len(patch := chosen["patch_size"]) == 2:
        return method.slices
    is_covered = "window_size" in chosen or not chosen["foreground_share"]
    return method.small_volumes if is_covered and math.prod(patch) <= SMALL_PATCH_VOXELS else {}
