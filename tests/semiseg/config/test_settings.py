import logging
import shlex
import sys
from pathlib import Path
from types import FunctionType

import pytest
from monai.bundle import ConfigParser, ConfigWorkflow

from admt_acdc import ADMTSettings
from common.base.errors import unwrap_monai_errors
from common.datasets.index import index_dataset
from mcf_la import MCFSettings
from semiseg import InputError, by_recipe
from semiseg.config.monai_adapter import parse_path_arguments
from semiseg.config.resolution import DERIVED_FIELDS, resolve_settings
from tests.support import BUNDLE, ROOT, TINY_SETTINGS, build_component, have_same_weights


def build_settings(**overrides):
    with unwrap_monai_errors():
        return build_component("settings", **{"dataset_dir": "LA"} | overrides)


def test_the_paper_recipe_is_the_published_one():
    paper = build_settings()
    assert (paper.recipe, paper.protocol, paper.unit, paper.max_iterations) == ("paper", "paper", "voxel", 6000)
    assert (paper.plan.patch_size, paper.plan.window_stride) == ((112, 112, 80), (18, 18, 4))
    assert (paper.num_labeled, paper.checkpoint_seconds, paper.bundle_root) == (16, 300, BUNDLE)


def test_strings_are_converted_to_the_field_types():
    settings = build_settings(
        learning_rate="1e-4", use_cdr="false", use_unlabeled="False", max_iterations="6e3", fold="null"
    )
    assert (settings.learning_rate, settings.use_cdr, settings.use_unlabeled) == (1e-4, False, False)
    assert (settings.max_iterations, settings.fold) == (6000, None)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"num_labelled": 8}, "num_labelled: did you mean num_labeled?"),
        ({"dataset": "LA"}, "dataset: did you mean dataset_dir?"),
        ({"optimizer": "adam"}, "optimizer: is a component"),
        ({"epochs": 8}, "epochs: "),
        ({"recipes#demo#widht": 8}, "recipes#demo#widht: did you mean width?"),
        ({"train#datset": 8}, "train#datset: did you mean dataset?"),
        ({"max_iterations": 0}, "max_iterations: should be greater than or equal to 1"),
        ({"max_iterations": 2.5}, "max_iterations: "),
        ({"max_iterations": True}, "max_iterations: needs a number"),
        ({"learning_rate": "nan"}, "learning_rate: "),
        ({"use_cdr": "maybe"}, "use_cdr: "),
        ({"recipe": "papr"}, "recipe: should be one of paper, fast, demo"),
        ({"protocol": "quick"}, "protocol: should be 'paper' or 'fast'"),
        ({"precision": "half"}, "precision: "),
        ({"device": "cuda:99"}, "device: is not a device of this machine"),
        ({"patch_size": [100, 112, 80]}, "patch_size: with 5 levels each axis is a multiple of 16"),
        ({"networks": ["vnet"]}, "networks: this method trains exactly 2"),
        ({"label_values": [1, 2]}, "label_values: 0 comes first"),
        ({"dataset_dir": ""}, "dataset_dir: needs a path"),
        ({"dataset_dir": True}, "dataset_dir: needs a path"),
        ({"dataset_dir": None, "recipe": "paper"}, "dataset_dir: the recipe 'paper' needs data"),
    ],
)
def test_an_invalid_setting_is_named_in_a_short_error(overrides, message):
    with pytest.raises(InputError) as error:
        build_settings(**overrides)
    assert message in str(error.value)
    assert len(str(error.value).splitlines()) <= 2


def test_a_user_defined_key_is_accepted_if_referenced():
    assert build_settings(rate=0.5, learning_rate="@rate").learning_rate == 0.5


def test_an_unusable_dataset_dir_is_an_error_and_no_demo(train, tmp_path):
    with pytest.raises(InputError, match="dataset_dir: there is no file or directory"):
        train(dataset_dir=tmp_path / "missing")


@pytest.mark.parametrize("name", ["scans #1", "$(é) 1", "@x", "%y"])
def test_paths_are_not_evaluated(train, data, tmp_path, monkeypatch, name):
    plain = train()
    monkeypatch.chdir(tmp_path)
    data.rename(name)
    assert have_same_weights(plain, train(dataset_dir=name, output_dir=f"{name} out"))
    assert (tmp_path / f"{name} out" / "model.pt").exists()


def test_paths_on_a_command_line_are_taken_as_typed():
    arguments = shlex.split("run --output_dir 2027_01 --dataset-dir=run#2 --weights --seed 1 --cache_dir @x")
    assert parse_path_arguments(arguments) == {"output_dir": Path("2027_01"), "dataset_dir": Path("run#2")}


@pytest.mark.parametrize(
    ("text", "parsed", "expected"),
    [("2027_01", 202701, "2027_01"), ("run#2", "run", "run#2"), ("null", "null", None), ("None", None, None)],
)
def test_monais_command_reads_a_path_verbatim_unless_it_is_null(monkeypatch, text, parsed, expected):
    """`parsed` is the value that Fire passes for `text`."""
    monkeypatch.setattr(sys, "argv", ["monai.bundle", "run", "--output_dir", text])
    monkeypatch.setattr("semiseg.config.monai_adapter.install_exception_hook", lambda: None)
    command_globals = {"__name__": "__main__", "__package__": "monai.bundle"}
    run_as_command = FunctionType((lambda function: function()).__code__, command_globals)
    settings = run_as_command(lambda: build_settings(output_dir=parsed))
    assert settings.output_dir == (expected and Path.cwd() / expected)


def test_resolve_settings_needs_no_workflow_and_ignores_the_command_line(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["monai.bundle", "run", "--dataset_dir", "ignored"])
    parser = ConfigParser()
    parser.read_config(BUNDLE / "configs" / "train.yaml")
    parser.update({"dataset_dir": str(tmp_path / "data"), "seed": 3, "width": 4})
    settings = resolve_settings(parser, tmp_path, "mcf_la.MCFSettings", {"seed": 5})
    assert isinstance(settings, MCFSettings)
    assert (settings.bundle_root, settings.dataset_dir) == (tmp_path, tmp_path / "data")
    assert (settings.seed, settings.plan.width, settings.max_iterations) == (5, 4, 6000)


@pytest.mark.parametrize(
    ("recipe", "expected", "messages"),
    [
        ("paper", "paper form", []),
        ("demo", "paper form", []),
        ("fast", "fast form", []),
        ("custom", "paper form", ["Recipe custom uses the paper form of str."]),
    ],
)
def test_by_recipe_logs_the_form_that_a_user_defined_recipe_gets(caplog, recipe, expected, messages):
    with caplog.at_level(logging.INFO, "semiseg"):
        assert by_recipe(recipe, "paper form", "fast form") == expected
    assert caplog.messages == messages


@pytest.mark.parametrize(
    ("factor", "change", "is_invalidated"),
    [
        (None, {"seed": 1}, False),
        (None, {"patch_size": [8, 8]}, False),
        (0.5, {"seed": 1}, False),
        (0.5, {"patch_size": [8, 8]}, False),
        ("$@settings.seed + 1", {"seed": 1}, True),
        ("$@settings.seed + 1", {"output_dir": "elsewhere"}, False),
        ("$@plan.patch_size[0]", {"patch_size": [8, 8]}, True),
        ("$len(@settings.bundle_root.name)", {"bundle_root": "elsewhere"}, True),
    ],
)
def test_the_cache_key_changes_with_a_setting_that_a_transform_reads(data, tmp_path, factor, change, is_invalidated):
    settings = TINY_SETTINGS | {"dataset_dir": data, "cache_dir": tmp_path / "cache"}
    if factor:
        step = {"_target_": "ScaleIntensityd", "keys": "image", "minv": None, "maxv": None, "factor": factor}
        settings["train#preprocessing#transforms#2"] = step
    for overrides in ({}, change):
        build_component("train#dataset", **settings | overrides).load(index_dataset(data).cases[:1])
    assert len(list((tmp_path / "cache" / "scans").glob("*.pt"))) == (2 if is_invalidated else 1)


def test_a_hash_survives_monais_parser():
    assert build_settings(dataset_dir="/data/scan #1").dataset_dir.name == "scan #1"


def test_monai_labels_epochs_become_iterations():
    assert build_settings(**{"train#trainer#max_epochs": 50}).max_iterations == 500


@pytest.mark.parametrize(("config", "workflow_type"), [("train", "train"), ("inference", "infer")])
def test_configs_have_monais_properties_and_building_them_writes_nothing(bundle, weights_3d, config, workflow_type):
    before = sorted(bundle.rglob("*"))
    overrides = {"weights": weights_3d, "dataset_dir": "missing"}
    workflow = ConfigWorkflow(str(bundle / "configs" / f"{config}.yaml"), workflow_type=workflow_type, **overrides)
    workflow.initialize()
    assert workflow.check_properties() == []
    assert sorted(bundle.rglob("*")) == before


def test_inference_builds_without_a_workflow_as_in_monai_label(weights_3d):
    parser = ConfigParser()
    parser.read_config(BUNDLE / "configs" / "inference.yaml")
    parser.config.update({"bundle_root": str(weights_3d.parents[2]), "device": "cpu", "use_click": False})
    assert len(parser.get_parsed_content("network_def").members) == 2
    assert parser.get_parsed_content("inferer").roi_size == (8, 8, 8)


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "reference" / "settings.md").read_text(encoding="utf-8")
    names = {
        *MCFSettings.model_fields,
        *ADMTSettings.model_fields,
        *type(build_settings().plan).model_fields,
        "subnet",
    } - DERIVED_FIELDS
    assert [name for name in sorted(names) if f"`{name}`" not in page] == []
