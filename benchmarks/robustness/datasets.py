"""The cases of the real datasets, and short training runs on a few of their labels."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from monai.bundle import ConfigParser

import semiseg
from common.datasets.case import Case
from common.datasets.index import index_dataset


def list_labeled_cases(root: Path, seed: int | None = None) -> list[Case]:
    """Return the labelled cases in `root`, shuffled if there is a `seed`."""
    cases = sorted((case for case in index_dataset(root).cases if case.label), key=lambda case: case.name)
    return cases if seed is None else [cases[index] for index in np.random.default_rng(seed).permutation(len(cases))]


def list_published_cases(root: Path, subset: str) -> list[Case]:
    """Return the cases in the list file of `subset` in `root`."""
    names = (root / f"{subset}.list").read_text().split()
    return [case for case in list_labeled_cases(root) if case.name in names]


def train_bundle(directory: Path, labeled: Sequence[Case], unlabeled: Sequence[Case], **settings: object) -> Path:
    """Plan a bundle in `directory` for `labeled` and `unlabeled`, train it with `settings`, and return it."""
    bundle, datalist = directory / "bundle", directory / "datalist.json"
    if not bundle.exists():
        entries = [{"image": str(case.image), "label": str(case.label)} for case in labeled]
        directory.mkdir(parents=True, exist_ok=True)
        datalist.write_text(json.dumps({"training": entries + [{"image": str(case.image)} for case in unlabeled]}))
        semiseg.new(bundle, datalist, max_minutes=1)
    semiseg.train(bundle, dataset_dir=datalist, cache_dir=directory.parent / "cache", **settings)
    return bundle


def build_prediction(bundle: Path, **settings: object) -> semiseg.Prediction:
    """Return the prediction workflow of `bundle`, with `settings`."""
    parser = ConfigParser()
    parser.read_config(bundle / "configs" / "inference.yaml")
    parser.update({"bundle_root": bundle, **settings})
    return parser.get_parsed_content("prediction")


def compute_dice(mask: np.ndarray, label: np.ndarray) -> float:
    """Return the mean Dice of `mask` over the classes in `label`."""
    pairs = [(mask == value, label == value) for value in np.unique(label[label != 0])]
    return float(np.mean([2 * (first & second).sum() / (first.sum() + second.sum()) for first, second in pairs]))
