"""The figures and versions in a rendered bundle."""

import json

import pytest

import semiseg
from semiseg.bundle.rendering import get_bundle_values, render_bundle
from semiseg.bundle.shipped import read_manifest
from tests.support import ROOT, read_json


@pytest.mark.parametrize("name", read_manifest())
def test_the_manifest_has_the_benchmarked_scores(name):
    rows = read_json(ROOT / "benchmarks" / "accuracy" / "shipped.json")
    assert read_manifest()[name]["scores"] in [row["mean"] for row in rows if row["bundle"] == name], "Run make bundles"


def test_a_card_pairs_each_published_score_with_its_experiment():
    card = render_bundle(get_bundle_values("mcf_la"))["docs/README.md"]
    assert "88.71 with 16 labels over five folds, and 90.49 in the paper's ablations" in card


def test_bundles_and_the_changelog_name_the_version_of_the_package():
    metadata = json.loads(render_bundle(get_bundle_values("mcf_la"))["configs/metadata.json"])
    assert metadata["required_packages_version"]["semiseg"] == semiseg.__version__
    assert f"\n## {semiseg.__version__}\n" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
