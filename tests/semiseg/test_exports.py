"""The public names of `semiseg`: they load, have types, and suffice for the examples, configs and docs."""

import ast
import re
import sys
from importlib import import_module

import pytest

import semiseg
from tests.support import ROOT, run_command

PUBLIC_PACKAGES = {"semiseg", "mcf_la", "admt_acdc"}


def iterate_imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_examples_import_only_public_names():
    exports = {f"{package}.{name}" for package in PUBLIC_PACKAGES for name in import_module(package).__all__}
    imported = {name for path in ROOT.glob("examples/**/*.py") for name in iterate_imported_names(path)}
    assert imported & (exports | PUBLIC_PACKAGES)
    private_roots = {name.split(".")[0] for name in imported - exports - PUBLIC_PACKAGES}
    assert not private_roots & {*PUBLIC_PACKAGES, "common", "benchmarks", "medpy"}


def test_configs_and_docs_use_only_public_names():
    paths = [*ROOT.glob("bundles/*/configs/*.yaml"), *ROOT.glob("docs/**/*.md"), ROOT / "README.md"]
    assert [path for path in paths if "common." in path.read_text(encoding="utf-8")] == []


def test_every_public_name_loads():
    assert [getattr(semiseg, name).__name__ for name in semiseg.__all__] == semiseg.__all__


@pytest.mark.slow
def test_mypy_accepts_every_export_and_reveals_its_type(tmp_path):
    script = tmp_path / "exports.py"
    script.write_text("".join(f"from semiseg import {name}\nreveal_type({name})\n" for name in semiseg.__all__))
    options = ["--no-implicit-reexport", "--follow-imports=silent", "--cache-dir", tmp_path / "cache"]
    result = run_command([sys.executable, "-m", "mypy", *options, script], cwd=ROOT)
    assert result.returncode == 0, result.stdout
    types = dict(zip(semiseg.__all__, re.findall(r'Revealed type is "(.*)"', result.stdout), strict=True))
    assert {name: text for name, text in types.items() if not text.startswith(("def ", "Overload("))} == {}
