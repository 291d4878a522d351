"""The code that a pack contains, and the packages that it needs."""

import ast
import re
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from common.base.errors import InputError
from semiseg.bundle.shipped import MANIFEST, PACKAGE
from semiseg.methods.registry import RECIPES_FILENAME

PACKAGES = ("semiseg", "common", "mcf_la", "admt_acdc")
DATA_FILENAMES = (MANIFEST.name, RECIPES_FILENAME, "py.typed")


def list_package_files() -> dict[str, Path]:
    """Return semiseg's files by their paths in a pack. Bytecode is excluded, because it holds local paths."""
    files = {
        path.relative_to(PACKAGE.parent).as_posix(): path
        for package in PACKAGES
        for path in (PACKAGE.parent / package).rglob("[!.]*")
    }
    return {
        name: path
        for name, path in files.items()
        if path.is_file() and (path.suffix == ".py" or "/templates/" in name or path.name in DATA_FILENAMES)
    }


def list_package_requirements() -> dict[str, str]:
    """Return each dependency's requirement specifier by its name."""
    try:
        lines = metadata.requires("semiseg") or []
    except metadata.PackageNotFoundError as error:
        raise InputError("Packing needs semiseg to be installed. The copy inside a pack is not sufficient.") from error
    return {re.split(r"[^\w.-]", line)[0]: line for line in lines if "extra ==" not in line}


def collect_bundle_code(bundle: Path, configs: object) -> tuple[dict[str, str], set[str]]:
    """Return the Python files in `bundle` that `configs` need, as text by path, and the packages that they import."""
    files: dict[str, str] = {}
    packages: set[str] = set()
    pending, visited = set(_iterate_config_modules(configs)), {*PACKAGES, "monai", "torch"}
    while pending := pending - visited:
        visited.add(module := pending.pop())
        if paths := [*bundle.glob(f"{module}.py"), *bundle.glob(f"{module}/**/[!.]*.py")]:
            for path in paths:
                source = files[path.relative_to(bundle).as_posix()] = path.read_text(encoding="utf-8-sig")
                pending.update(_iterate_imported_modules(source, str(path)))
        elif module not in sys.stdlib_module_names:
            if not (providers := metadata.packages_distributions().get(module)):
                raise InputError(f"The bundle needs the module {module}. Move it into {bundle}, so that it is packed.")
            packages.update(providers)
    return files, packages


def _iterate_config_modules(node: object) -> Iterator[str]:
    if isinstance(node, dict):
        for key, value in node.items():
            if str(key).endswith(("_target_", "schema")) and isinstance(value, str):
                yield from re.findall(r"^(\w+)\.", value)
            else:
                yield from _iterate_config_modules(value)
    elif isinstance(node, list):
        for value in node:
            yield from _iterate_config_modules(value)
    elif isinstance(node, str) and node.startswith(("$import ", "$from ")):
        yield from _iterate_imported_modules(node[1:], node)


def _iterate_imported_modules(source: str, origin: str) -> Iterator[str]:
    try:
        tree = ast.parse(source)
    except SyntaxError as error:
        raise InputError(f"{origin} is not valid Python: {error.msg}, in line {error.lineno}") from error
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
