"""A trained bundle and its studies, of which each test gets a copy."""

import shutil

import pytest

import semiseg
from semiseg.label.studies import Studies
from tests.studies import CLASSES, SHORT_ROUND, write_studies


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """An unplanned bundle after its first round, by MONAI's entry point, on 8 studies of which 5 are labelled."""
    root = tmp_path_factory.mktemp("trained")
    semiseg.train(
        semiseg.new(root / "bundle", classes=CLASSES), dataset_dir=write_studies(root / "studies", 8, 5), **SHORT_ROUND
    )
    return root


@pytest.fixture
def bundle(trained, tmp_path):
    return shutil.copytree(trained / "bundle", tmp_path / "bundle")


@pytest.fixture
def studies(trained, tmp_path):
    return Studies(shutil.copytree(trained / "studies", tmp_path / "studies"))
