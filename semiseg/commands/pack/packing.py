"""Packing a bundle, its code and its weights into a .zip without private data."""

import filecmp
import json
import re
import stat
import sys
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import yaml
from monai.bundle import ConfigParser
from monai.utils import ensure_tuple

from common.base.errors import InputError, unwrap_monai_errors
from common.base.hashing import compute_file_digest
from common.base.output_directory import OutputDirectory
from common.runtime.serialization import Weights
from common.schemas.bundle_paths import (
    EVALUATE_CONFIG,
    INFERENCE_CONFIG,
    INSTALLED_WEIGHTS,
    LOGGING_CONFIG,
    METADATA,
    TRAIN_CONFIG,
)
from common.schemas.results import MODEL_FILENAME, RUNS_DIRECTORY, read_run_record
from semiseg.bundle.rendering import TEMPLATE_DIRECTORY
from semiseg.commands.pack.card import NO_TERMS, Metadata, create_model_card
from semiseg.commands.pack.code import collect_bundle_code, list_package_files, list_package_requirements
from semiseg.commands.pack.privacy import (
    NAMES_KEY,
    CaseNames,
    Config,
    check_for_leaks,
    clear_private_settings,
    iterate_strings,
)
from semiseg.commands.pack.stock_bundle import STOCK_VERSIONS, StockBundle, translate_bundle

CARD, STOCK_CONFIG = "docs/README.md", "configs/inference.json"
# Each job's config, and the key whose instantiation checks it against the weights.
JOBS = {INFERENCE_CONFIG: "network_def", EVALUATE_CONFIG: "settings", TRAIN_CONFIG: "settings"}
LARGE_FILE_BYTES = 25_000_000  # The model zoo keeps larger files outside its repository.


def pack(
    bundle: str | PathLike[str],
    output_dir: str | PathLike[str],
    weights: str | PathLike[str] | None = None,
    keep_case_names: bool = False,
    inference_only: bool = False,
) -> Path:
    """Write a trained bundle as a .zip that contains its code, and no scans, case names or paths.

    Args:
        bundle: The bundle's directory.
        output_dir: The directory for `<bundle>_v<version>.zip`.
        weights: A run's model.pt. The default is the bundle's models/model.pt.
        keep_case_names: Keep test_cases, validation_cases and patients in the configs.
        inference_only: Write a bundle that only predicts, and needs MONAI but not semiseg, for the model zoo and
            MONAI Deploy. Its file name ends in `_inference.zip`.

    Returns:
        The path of the .zip file.
    """
    root = Path(bundle).expanduser().resolve()
    source = Path(weights).expanduser().absolute() if weights else root / INSTALLED_WEIGHTS
    texts = _read_bundle(root)
    metadata = _read_metadata(root, texts.pop(METADATA))
    configs = {name: _parse_mapping(root / name, texts.pop(name)) for name in list(texts) if name.endswith(".yaml")}
    model = Weights.load(source)
    records = {
        path: record
        for path in (source.parent, *root.glob(f"{RUNS_DIRECTORY}/*/"))
        if (record := read_run_record(path))
    }
    run_directory = next((path for path in records if _has_weights(path, source)), None)

    removed = [item for config in configs.values() for item in clear_private_settings(config, keep_case_names).items()]
    case_lists = [value for key, value in removed if NAMES_KEY.fullmatch(key)]
    case_lists += [cases for record in records.values() for cases in record.cases.values()]
    names = CaseNames(
        () if keep_case_names else (name for text in iterate_strings(case_lists) for name in text.split(","))
    )
    stock = None
    if inference_only:
        with _open_config(root, INFERENCE_CONFIG, configs[INFERENCE_CONFIG], source) as parser:
            stock = translate_bundle(parser)
        configs, scripts, versions = {STOCK_CONFIG: stock.config}, stock.scripts, STOCK_VERSIONS
        requirements = {package: f"{package}=={number}" for package, number in versions.items()}
        texts = {name: text for name, text in texts.items() if name in (CARD, "LICENSE", LOGGING_CONFIG)}
    else:
        scripts, packages = collect_bundle_code(root, configs)
        requirements = {package: package for package in packages} | list_package_requirements()
        versions = {package: version(package).partition("+")[0] for package in requirements}
    texts[CARD], metadata = create_model_card(texts[CARD], metadata, model, run_directory, versions, names, stock)
    stored = [model.plan.model_dump(), model.provenance.model_dump(), list(model.state)]
    # The generated network file is semiseg's own source.
    contents = texts | ({} if stock else scripts) | configs
    check_for_leaks(contents | {METADATA: metadata, INSTALLED_WEIGHTS: stored, "The bundle's name": root.name}, names)
    for name, key in () if stock else JOBS.items():  # A config must not reject the weights on another machine.
        with _open_config(root, name, configs[name], source) as parser:
            parser.get_parsed_content(key)

    texts |= scripts | {name: _format_config(name, config) for name, config in configs.items()}
    texts[METADATA] = json.dumps(metadata, indent=2) + "\n"
    texts["requirements.txt"] = "".join(f"{line}\n" for line in requirements.values())
    files = {} if stock else {name: path.read_bytes() for name, path in list_package_files().items()}
    files |= {name: text.encode() for name, text in texts.items()} | _serialize_weights(model, stock)
    output_directory = OutputDirectory(Path(output_dir).expanduser())
    archive = f"{root.name}_v{metadata['version']}{'_inference' * inference_only}.zip"
    with output_directory.write_atomically(archive) as path:
        _write_zip(path, root.name, files)

    print(f"Weights: {source}")
    for difference in stock.differences if stock else ():
        print(difference.replace("`", ""))
    if removed and not stock:
        print(f"Removed from the configs: {', '.join(dict.fromkeys(key for key, _ in removed))}")
    if not run_directory:
        print("Their training run was not found. If it had an output_dir, give --weights OUTPUT_DIR/model.pt.")
    if NO_TERMS in texts[CARD]:
        print(f"Before publishing, state the data's terms in {root / CARD}, and the authors in {root / METADATA}.")
    if "large_files.yml" in files:
        print("For the model zoo, upload models/model.pt and put its URL in large_files.yml.")
    return output_directory.path / archive


def _has_weights(run_directory: Path, weights: Path) -> bool:
    return (path := run_directory / MODEL_FILENAME).exists() and filecmp.cmp(path, weights, shallow=False)


def _read_bundle(root: Path) -> dict[str, str]:
    """Read only the files that semiseg generates. Runs, predictions and all other files are excluded."""
    template = TEMPLATE_DIRECTORY / "bundle"
    names = [path.relative_to(template).as_posix() for path in sorted(template.rglob("*"))]
    names = [name for name in names if (root / name).is_file()]
    if missing := [name for name in ("LICENSE", CARD, METADATA, *JOBS) if name not in names]:
        raise InputError(f"bundle: {root} is not a complete bundle. It is missing {', '.join(missing)}.")
    texts = {}
    for name in names:
        try:
            texts[name] = (root / name).read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise InputError(f"{root / name} is not UTF-8 text. Save it as UTF-8.") from error
    return texts


def _parse_mapping(path: Path, text: str) -> dict[str, Any]:
    try:
        values = json.loads(text) if path.suffix == ".json" else yaml.safe_load(text)
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path} cannot be read: {error}") from error
    if not isinstance(values, dict):
        raise InputError(f"{path}: expected a mapping, got {type(values).__name__}")
    return values


def _read_metadata(root: Path, text: str) -> Metadata:
    metadata = _parse_mapping(root / METADATA, text)
    required = ("schema", "version", "task", "description", "authors", "copyright")
    if missing := [key for key in required if not isinstance(metadata.get(key), str)]:
        raise InputError(f"{root / METADATA}: the model zoo needs {', '.join(missing)}, as text in quotes.")
    match metadata.get("network_data_format"):
        case {"inputs": {"image": dict()}, "outputs": {"pred": {"channel_def": dict()}}}:
            pass
        case _:
            raise InputError(f"{root / METADATA}: network_data_format should describe image, and pred's channel_def.")
    if not re.fullmatch(r"\w[\w.+-]*", metadata["version"]):
        raise InputError(f"{root / METADATA}: expected a version such as 1.0.0, got {metadata['version']!r}")
    return metadata


@contextmanager
def _open_config(root: Path, name: str, config: Config, weights: Path) -> Iterator[ConfigParser]:
    """Yield a parser of `config`, the file `name` of the bundle `root`, with `weights` and the bundle's modules."""
    sys.path.insert(0, str(root))
    try:
        parser = ConfigParser({})
        parser.update(deepcopy(config) | {"bundle_root": root, "dataset_dir": root, "weights": weights})
        with unwrap_monai_errors():
            yield parser
    except InputError as error:
        raise InputError(f"{root / name} would not run in the pack. {error}") from error
    finally:
        sys.path.remove(str(root))


def _format_config(name: str, config: Config) -> str:
    """Serialise `config`, the file `name`, without its comments, which can hold private data."""
    if name == STOCK_CONFIG:
        return json.dumps(config, indent=2) + "\n"
    if config.get("run") and "initialize" in config:  # MONAI finds a bundle's modules only after `run` begins.
        config = config | {"run": [*ensure_tuple(config["initialize"]), *ensure_tuple(config["run"])]}
        del config["initialize"]
    return yaml.safe_dump(config, sort_keys=False, default_flow_style=None, width=120)


def _serialize_weights(model: Weights, stock: StockBundle | None) -> dict[str, bytes]:
    """Save `model` without the rest of a checkpoint, or the bare state dict of `stock`. Return the files by path."""
    with TemporaryDirectory() as directory:
        path = Path(directory, MODEL_FILENAME)
        if stock:
            torch.save(stock.state, path)
        else:  # A tensor that is a view would be saved with all of its storage.
            replace(model, state={name: tensor.clone() for name, tensor in model.state.items()}).save(path)
        files, digest = {INSTALLED_WEIGHTS: path.read_bytes()}, compute_file_digest(path)
    if len(files[INSTALLED_WEIGHTS]) > LARGE_FILE_BYTES:
        entry = {"path": INSTALLED_WEIGHTS, "url": "", "hash_val": digest, "hash_type": "sha256"}
        files["large_files.yml"] = yaml.safe_dump({"large_files": [entry]}, sort_keys=False).encode()
    return files


def _write_zip(path: Path, root_name: str, files: Mapping[str, bytes]) -> None:
    """Omit timestamps and owners, so that the archive is reproducible."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in sorted(files.items()):
            entry = zipfile.ZipInfo(f"{root_name}/{name}")
            entry.external_attr = (stat.S_IFREG | 0o644) << 16
            # Weights compress poorly, and compressing them takes seconds.
            archive.writestr(entry, content, zipfile.ZIP_STORED if name == INSTALLED_WEIGHTS else zipfile.ZIP_DEFLATED)
