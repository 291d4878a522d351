"""Renders bundles from the templates. A config cannot import another at run time, so each is a complete file."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from common.base.errors import InputError
from common.base.escaping import escape_config_value, escape_markdown
from common.base.output_directory import create_directories, require_empty_directory, write_atomically
from common.datasets.published.reported_scores import find_reported_scores
from common.schemas.bundle_paths import INSTALLED_WEIGHTS
from semiseg.bundle.shipped import find_weights, read_manifest
from semiseg.methods.registry import Method, get_method, list_methods

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
UNLISTED_SCORES = {"text": "See the papers that report this method", "experiments": []}

Values = dict[str, Any]


def merge_values(*layers: Mapping[str, Any]) -> Values:
    """Merge `layers`, of which the last has precedence. Groups of settings are merged, and components replaced."""
    values: Values = {}
    for layer in layers:
        for key, value in layer.items():
            is_group = isinstance(value, dict) and "_target_" not in value
            values[key] = values.get(key, {}) | value if is_group else value
    return values


def read_value_table() -> Values:
    """Read values.yaml, which holds all values except the methods'."""
    return yaml.safe_load((TEMPLATE_DIRECTORY / "values.yaml").read_bytes())


def get_method_values(table: Values, method: Method) -> Values:
    """Return the defaults of `table`, with the names and the paper's values of `method`."""
    names = {key: getattr(method, key) for key in ("name", "full_name", "reference", "trainer", "schema")}
    return merge_values(table["defaults"], names, method.paper)


def get_bundle_values(name: str) -> Values:
    """Return the template values of the benchmark bundle called `name`."""
    table = read_value_table()
    bundles = table["bundles"] | {
        f"{method_name}_{dataset_name}": {"published": UNLISTED_SCORES} | values
        for method_name in list_methods()
        for dataset_name, values in get_method(method_name).bundles.items()
    }
    if name not in bundles:
        raise InputError(f"There is no bundle {name!r}. There are {', '.join(bundles)}.")
    method_name, dataset_name = name.rsplit("_", 1)
    method, dataset = get_method(method_name), table["datasets"][dataset_name]
    fast = {key: value for group in merge_values(table["fast"], method.fast).values() for key, value in group.items()}
    values = merge_values(
        get_method_values(table, method),
        {"demo": table["demo"] | method.demo, "fast": fast | dataset["planned"]},
        dataset,
        bundles[name],
        {"shipped": shipped} if (shipped := read_manifest().get(name)) else {},
    )
    experiments = values["published"]["experiments"] if values["published"] else ()
    return values | {"published_dice": [_format_published_dice(values, *experiment) for experiment in experiments]}


def _format_published_dice(values: Values, split: str, num_labeled: int) -> str:
    # Any fold but 0 selects the cross-validation mean alone.
    benchmark = {"dataset": values["dataset"], "split": split, "fold": 1 if split == "folds" else None}
    scores = find_reported_scores(benchmark, num_labeled, "paper")
    return next(f"{100 * score.dice:.2f}" for score in scores if score.method == values["name"])


def _format_yaml(value: object) -> str:
    sequence = yaml.safe_dump([escape_config_value(value)], default_flow_style=True, sort_keys=False, width=math.inf)
    return sequence.strip()[1:-1]


def create_template_environment() -> Environment:
    """Return the Jinja environment of the bundle and model card templates."""
    loader = FileSystemLoader(TEMPLATE_DIRECTORY)
    environment = Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"yaml": _format_yaml, "escape_config": escape_config_value, "markdown": escape_markdown}
    return environment


def _convert_to_ascii(config: str) -> str:
    """MONAI reads configs in the locale's encoding, which on Windows is not UTF-8. Values are already escaped."""
    return config.replace("×", "x").replace("°", " degrees").encode("ascii", "replace").decode()


def render_bundle(values: Values) -> dict[str, str]:
    """Return the text of each file, by its path in the bundle, for the template `values`."""
    environment = create_template_environment()
    files = {
        name.removeprefix("bundle/"): environment.get_template(name).render(values)
        for name in environment.list_templates(filter_func=lambda name: name.startswith("bundle/"))
    }
    return {name: _convert_to_ascii(text) if name.startswith("configs/") else text for name, text in files.items()}


def write_bundle(directory: Path, values: Values) -> None:
    """Render the templates with `values` into `directory`."""
    for name, text in render_bundle(values).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, encoding="utf-8")


def write_new_bundle(directory: Path, files: Mapping[str, str | bytes]) -> None:
    """Write `files`, by relative path, into the new or empty `directory`.

    A failure removes every file and directory that was created, so that the command can be repeated.
    """
    require_empty_directory(directory)
    with ExitStack() as rollback:
        for name, content in files.items():
            path = directory / name
            create_directories(path.parent, rollback)
            rollback.callback(path.unlink, missing_ok=True)
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)
        rollback.pop_all()


def copy_bundle(name: str, folder: str | PathLike[str]) -> Path:
    """Write a benchmark bundle, with its shipped weights if it has any, and return its directory.

    Args:
        name: The bundle's name, such as mcf_la.
        folder: A new or empty directory.
    """
    values, target = get_bundle_values(name), Path(folder).expanduser()
    weights = {INSTALLED_WEIGHTS: find_weights(name).read_bytes()} if "shipped" in values else {}
    write_new_bundle(target, {**render_bundle(values), **weights})
    return target
