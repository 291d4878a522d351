"""Discovery of methods."""

import sys

import pytest

import semiseg
from semiseg import methods
from semiseg.methods.registry import get_method, list_methods
from tests.studies import CLASSES, write_studies
from tests.support import ROOT, read_json, run_command

TRAINER = "semiseg.methods.cross_teaching.trainer.CPSTrainer"
RECIPES = f"""
name: CPS
full_name: cross pseudo supervision
reference: Chen et al., CVPR 2021.
trainer: {TRAINER}
fast:
  method: {{cross_weight: 0.25}}
  plan: {{networks: [light, light], width: 2}}
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A temporary subpackage of semiseg.methods."""
    directory = tmp_path / "methods" / "cross_teaching"
    directory.mkdir(parents=True)
    (directory / "__init__.py").touch()
    (directory / "trainer.py").write_bytes((ROOT / "examples" / "cps.py").read_bytes())
    (directory / "recipes.yaml").write_text(RECIPES)
    search_path = [*methods.__path__, str(directory.parent)]
    monkeypatch.setattr(methods, "__path__", search_path)
    monkeypatch.setattr(methods.__spec__, "submodule_search_locations", search_path)
    yield directory
    vars(methods).pop(directory.name, None)
    for name in [name for name in sys.modules if name.startswith("semiseg.methods.cross_teaching")]:
        del sys.modules[name]


@pytest.mark.parametrize("is_planned", [True, False])
def test_a_subpackage_is_registered_and_trains_with_no_other_edit(package, tmp_path, is_planned):
    studies = write_studies(tmp_path / "studies", 3, 2)
    bundle = semiseg.new(tmp_path / "bundle", studies if is_planned else None, package.name, CLASSES)
    run = semiseg.train(bundle, dataset_dir=studies, max_iterations=2, device="cpu", precision="float32")
    record = read_json(run / "settings.json")
    assert (record["components"]["train"]["trainer"]["_target_"], record["cross_weight"]) == (TRAINER, 0.25)


@pytest.mark.parametrize("filename", ["trainer.py", "recipes.yaml"])
def test_an_incomplete_subpackage_is_not_registered(package, filename):
    assert package.name in list_methods()
    (package / filename).unlink()
    with pytest.raises(semiseg.InputError, match=r"method: should be mcf or admt.*got 'cross_teaching'"):
        get_method(package.name)


def test_the_registry_does_not_import_pytorch():
    code = "import sys; from semiseg.methods.registry import *; [*map(get_method, list_methods())]; print(*sys.modules)"
    modules = run_command([sys.executable, "-c", code], cwd=ROOT, check=True).stdout.split()
    assert "torch" not in modules
