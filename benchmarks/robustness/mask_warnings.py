"""How often prediction warns of a good mask."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.harness import BUNDLES
from benchmarks.robustness.datasets import (
    build_prediction,
    compute_dice,
    list_labeled_cases,
    list_published_cases,
    train_bundle,
)
from common.datasets.loading import load_case
from common.datasets.ranges import create_scan_ranges, merge_ranges
from common.inference.plausibility import find_volume_warnings
from common.schemas.plan import Plan

MIN_DICE = 0.8
SHIPPED_BUNDLES = {"ACDC": "admt_acdc", "LA": "mcf_la"}
LABEL_COUNT, SCORED_COUNT = 5, 40
SHORT_RUN = {"use_unlabeled": False, "width": 8, "levels": 4, "max_iterations": 600, "labeled_batch_size": 4}
TRAINING_SETTINGS = {
    "Task04_Hippocampus": {"patch_size": [24, 32, 24], "window_size": [48, 64, 48], "labeled_batch_size": 1},
    "Prostate": {"patch_size": [48, 48], "window_size": [64, 64], "spacing": [2, 2], "rotation": 15},
    "HC18": {"patch_size": [48, 48], "window_size": [72, 72], "coarsening": 4},
}


def measure_prediction_warnings(data: str, work: str, dataset: str) -> None:
    """Count the warnings about masks of `dataset` with a Dice above `MIN_DICE`, and about the others."""
    root, counts = Path(data).expanduser() / dataset, np.zeros((2, 2), int)
    if dataset in SHIPPED_BUNDLES:
        bundle, scored = BUNDLES / SHIPPED_BUNDLES[dataset], list_published_cases(root, "test")
    else:
        cases = list_labeled_cases(root, seed=0)
        bundle = train_bundle(Path(work, dataset), cases[:LABEL_COUNT], [], **SHORT_RUN | TRAINING_SETTINGS[dataset])
        scored = cases[-SCORED_COUNT:]
    predictor = build_prediction(bundle).predictor
    for case in scored:
        item = predictor.preprocess(predictor.load({"image": case.image}), case.image)
        item |= predictor.infer(item["image"], item["grid"])
        mask, label = item["pred"][0].numpy(), load_case(case).label
        assert label is not None
        has_warning = bool(predictor.review_mask(mask, item, case.name).warnings)
        counts[int(compute_dice(mask, label) > MIN_DICE)] += [has_warning, 1]
    print(f"Result: {dataset}: warned of {{}} of {{}} good masks, and {{}} of {{}} others".format(*counts[::-1].flat))


def measure_reference_warnings(data: str, datasets: Sequence[str], label_count: int = 3, seed_count: int = 100) -> None:
    """Print the warning rate of reference masks, over `seed_count` random sets of `label_count` training labels."""
    for dataset in datasets:
        scans = []
        for case in list_labeled_cases(Path(data).expanduser() / dataset):
            loaded = load_case(case)
            assert loaded.label is not None
            scans.append(
                (loaded.label.shape, loaded.spacing_mm, np.bincount(loaded.label[loaded.label != 0], minlength=256))
            )
        values = np.flatnonzero(sum(counts for *_, counts in scans)).tolist()
        plan = Plan(normalization="zscore", patch_size=(16, 16), networks=("unet",), label_values=(0, *values))
        ranges = [create_scan_ranges(size, spacing, (), counts[values].tolist()) for size, spacing, counts in scans]
        rates = []
        for seed in range(seed_count):
            order = np.random.default_rng(seed).permutation(len(scans))
            training = merge_ranges(ranges[index] for index in order[:label_count])
            others = (scans[index] for index in order[label_count:])
            warnings = [
                find_volume_warnings(counts[values].tolist(), spacing, plan, training, label_count)
                for _, spacing, counts in others
            ]
            rates.append(np.mean(list(map(bool, warnings))))
        print(f"Result: {dataset}: mean {np.mean(rates):.1%}, maximum {max(rates):.1%}", flush=True)
