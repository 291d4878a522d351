"""Training from weights: how their plan and recipe combine with the bundle's."""

import logging

import pytest
import yaml

import semiseg
from common.base.errors import unwrap_monai_errors
from common.runtime.serialization import Weights
from common.schemas.plan import Plan
from common.schemas.provenance import Provenance
from semiseg import InputError
from semiseg.bundle.shipped import find_weights
from tests.support import BUNDLE, build_component, read_json

PLAN = {"normalization": "zscore", "patch_size": [16, 16, 16], "networks": ["vnet", "resvnet"]}
FINGERPRINTS = {"learnt_from": (), "seen_unlabeled": (), "chosen_on": ()}
PROVENANCE = {"protocol": "fast", "largest_component": False, "iteration": 1, **FINGERPRINTS}

# A bundle from `new` has one recipe.
SINGLE_RECIPE = {"paper": yaml.safe_load((BUNDLE / "configs" / "train.yaml").read_bytes())["recipes"]["paper"]}


@pytest.fixture
def write_weights(tmp_path):
    def write_file(recipe=None, **plan):
        provenance = Provenance(**PROVENANCE, started_from=None, custom_preprocessing=None, recipe=recipe)
        Weights({}, Plan.validate_values(PLAN | plan), provenance).save(tmp_path / "model.pt")
        return tmp_path / "model.pt"

    return write_file


def resolve_settings(weights, recipe_values=None, **settings):
    """Resolve mcf_la's train.yaml for `weights`, with `recipe_values` in its default recipe."""
    overrides = {f"recipes#paper#{name}": value for name, value in (recipe_values or {}).items()}
    with unwrap_monai_errors():
        return build_component("settings", dataset_dir=weights.parent, weights=weights, **overrides, **settings)


@pytest.mark.parametrize(
    "values",
    [
        {"class_names": ("liver",)},
        {"ignore_value": 9, "channel_names": ("t1",)},
        {"orientation": "RAS", "spacing": (1.5, 1.5, 3.0), "coarsening": 1.0},
    ],
)
def test_values_that_the_weights_lack_come_from_the_bundle(write_weights, values):
    plan = resolve_settings(write_weights(coarsening=2), values).plan
    assert plan.model_dump(include=set(values)) == values
    assert plan.patch_size == (16, 16, 16)


@pytest.mark.parametrize(
    ("name", "stored", "planned", "message"),
    [
        ("class_names", ["liver"], ["spleen"], r'\["liver"\].*\["spleen"\]'),
        ("label_values", [0, 1, 2], [0, 1], r"\[0, 1, 2\].*\[0, 1\]"),
        ("channel_names", ["t1"], ["adc"], r'\["t1"\].*\["adc"\]'),
    ],
)
def test_a_semantic_conflict_names_both_values(write_weights, name, stored, planned, message):
    weights = write_weights(**{name: stored})
    recipes = {"paper": SINGLE_RECIPE["paper"] | {name: planned}}
    with pytest.raises(InputError, match=f"{name}: .*{message}.*--{name}"):
        resolve_settings(weights, recipes=recipes)
    assert list(getattr(resolve_settings(weights, recipes=recipes, **{name: stored}).plan, name)) == stored


def test_other_differences_are_logged_with_both_values(write_weights, caplog):
    weights = write_weights(patch_size=[16, 16], class_names=["Liver"])
    with caplog.at_level(logging.INFO, "semiseg"):
        plan = resolve_settings(weights, {"spacing": [1, 1, 2], "class_names": ["liver"]}).plan
    assert (plan.spacing, plan.class_names) == (None, ("Liver",))
    assert "patch_size: the weights have [16, 16], and the bundle has [112, 112, 80]" in caplog.text
    assert "spacing: the weights have null, and the bundle has [1.0, 1.0, 2.0]" in caplog.text


def test_a_benchmark_bundle_or_weights_in_the_bundle_keep_the_weights_label_values(write_weights, tmp_path):
    weights = write_weights(label_values=[0, 7])
    assert resolve_settings(weights).plan.label_values == (0, 7)
    assert resolve_settings(weights, recipes=SINGLE_RECIPE, bundle_root=tmp_path).plan.label_values == (0, 7)


@pytest.mark.parametrize(("stored", "expected"), [("fast", "fast"), (None, "paper"), ("demo", "paper"), ("x", "paper")])
def test_the_stored_recipe_takes_precedence_over_the_most_similar(write_weights, stored, expected):
    assert resolve_settings(write_weights(stored)).recipe == expected


def test_shipped_classes_can_be_renamed_but_not_reordered():
    weights, names = find_weights("admt_acdc"), ("RV", "myocardium", "LV")
    assert resolve_settings(weights, bundle="admt_acdc", class_names=names).plan.class_names == names
    with pytest.raises(InputError, match=r'expected \["right ventricle".*got \["left ventricle"'):
        resolve_settings(weights, bundle="admt_acdc", class_names=["left ventricle", "myocardium", "right ventricle"])
    with pytest.raises(InputError, match=r"""To rename the classes, add --class_names '\["RV", """):
        resolve_settings(weights, {"class_names": names}, bundle="admt_acdc")


def test_fine_tuning_stores_the_bundles_class_names_and_resumes_earlier_runs(train, bundle, data, tmp_path):
    settings = {"weights": train() / "model.pt", "dataset_dir": data, "num_labeled": 2, "max_iterations": 1}
    earlier = semiseg.train(bundle, **settings, output_dir=tmp_path / "earlier")
    identity = read_json(earlier / "settings.json")["identity"]
    config = yaml.safe_load((bundle / "configs/train.yaml").read_bytes())
    config["recipes"]["paper"]["class_names"] = ["liver"]
    (bundle / "configs/train.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    assert read_json(semiseg.train(bundle, **settings, output_dir=earlier) / "settings.json")["identity"] == identity
    assert Weights.load(semiseg.train(bundle, **settings) / "model.pt").plan.class_names == ("liver",)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"default_recipe": "Paper"}, r"default_recipe: should be one of the recipes \['paper', .*got 'Paper'"),
        ({"default_recipe": None}, "default_recipe: .*got None"),
        ({"recipes#fast": None}, "recipes#fast: should hold settings"),
    ],
)
def test_an_invalid_recipe_declaration_is_named(write_weights, override, message):
    with pytest.raises(InputError, match=message):
        resolve_settings(write_weights(), **override)
