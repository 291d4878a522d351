"""What `largest_component: auto` removes: no lesion on ProstateLesion, and the false positives on ACDC."""

from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage

from benchmarks.harness import BUNDLES
from benchmarks.robustness.datasets import (
    build_prediction,
    compute_dice,
    list_labeled_cases,
    list_published_cases,
    train_bundle,
)
from common.data.cache import CachedDataset, CacheOptions
from common.datasets.case import Case
from common.datasets.loading import load_case
from common.inference.connectivity import ConnectivityEvidence
from common.inference.predictor import Predictor
from common.metrics.aggregation import score_case
from common.transforms.postprocessing import KeepLargestd

LABEL_COUNT, UNLABELED_COUNT = 3, 40
MIN_LESION_VOXELS = 10
LESION_SETTINGS = {"max_iterations": 200, "width": 8, "levels": 3, "spacing": [2, 2], "window_size": [64, 64]}
LESION_SETTINGS |= {"patch_size": [32, 32], "labeled_batch_size": 6, "unlabeled_batch_size": 14}
# So short a run predicts empty masks with the defaults. The large unlabelled batch allows over 20 estimates.
LESION_SETTINGS |= {"warmup_share": 0.9, "learning_rate": 0.05}


def _predict_mask(predictor: Predictor, case: Case) -> np.ndarray:
    item = predictor.preprocess(predictor.load({"image": case.image}), case.image)
    return predictor.infer(item["image"], item["grid"])["pred"][0].numpy()


def _keep_largest(mask: np.ndarray, enabled: bool | str) -> np.ndarray:
    return KeepLargestd("pred", enabled)({"pred": torch.from_numpy(mask)[None]})["pred"][0].numpy()  # type: ignore[arg-type]


def _find_components(case: Case) -> list[np.ndarray]:
    components, count = ndimage.label(load_case(case).label, np.ones((3, 3, 3)))
    return [components == index + 1 for index in range(count)]


def measure_lost_lesions(data: str, work: str, seed_count: int = 10, single_lesion: bool = False) -> None:
    """Train on `seed_count` random sets of 3 labels, and count the predicted lesions that post-processing removes.

    Every scan with several lesions is predicted, unless its label was trained on. A lesion counts as removed if it
    loses any predicted voxel. With `single_lesion`, only labels with one component are trained on.
    """
    root, totals = Path(data).expanduser() / "ProstateLesion", Counter[str]()
    components = {case.name: _find_components(case) for case in list_labeled_cases(root)}
    lesions = {name: [mask for mask in masks if mask.sum() >= MIN_LESION_VOXELS] for name, masks in components.items()}
    for seed in range(seed_count):
        cases = list_labeled_cases(root, seed)
        labeled = [case for case in cases if len(components[case.name]) == 1 or not single_lesion][:LABEL_COUNT]
        others = [case for case in cases if case not in labeled]
        bundle = train_bundle(
            Path(work, f"lesions-{seed}-{single_lesion}"), labeled, others[:UNLABELED_COUNT], **LESION_SETTINGS
        )
        predictor = build_prediction(bundle).predictor
        unfiltered, counts = replace(predictor, connected_structures=()), Counter[str]()
        for case in (case for case in others if len(lesions[case.name]) > 1):
            raw = _predict_mask(unfiltered, case)
            default = _predict_mask(predictor, case) if predictor.connected_structures else raw
            largest = _keep_largest(raw, True)
            for lesion in lesions[case.name]:
                counts["lesions"] += 1
                counts["predicted"] += bool(raw[lesion].any())
                counts["removed by the default"] += bool((default != raw)[lesion].any())
                counts["removed by true"] += bool((largest != raw)[lesion].any())
        totals.update(counts)
        settings = predictor.settings
        print("Result:", seed, settings.largest_component, predictor.connected_structures, dict(counts), flush=True)
    print("Result: total", dict(totals))


def measure_acdc_gain(data: str, work: str, bundle: str = str(BUNDLES / "admt_acdc"), label_count: int = 14) -> None:
    """Score the weights of `bundle` on ACDC's validation scans with each `largest_component`.

    The evidence for `auto` comes from the first `label_count` training scans' labels, and from predictions of the next.
    """
    root, scores = Path(data).expanduser() / "ACDC", defaultdict(list)
    prediction = build_prediction(Path(bundle), largest_component="auto")
    predictor, plan = replace(prediction.predictor, connected_structures=()), prediction.settings.plan
    dataset = CachedDataset(CacheOptions(plan=plan, cache_dir=Path(work, "cache")), prediction.dataset.transform)
    scans = dataset.load(list_published_cases(root, "train")[: label_count + UNLABELED_COUNT // 2])
    evidence = ConnectivityEvidence(plan, scans[:label_count])
    for index, scan in enumerate(scans[label_count:]):
        evidence.add_prediction(index, predictor.infer(scan.image)["pred"][0].numpy())
    automatic = replace(predictor, connected_structures=evidence.find_connected_structures())
    print("Result:", automatic.connected_structures)
    for case in list_published_cases(root, "val"):
        raw, label = _predict_mask(predictor, case), load_case(case).label
        assert label is not None
        masks = {"false": raw, "joint": _keep_largest(raw, "joint"), "auto": _predict_mask(automatic, case)}
        for name, mask in masks.items():
            rows = score_case(case.name, torch.from_numpy(mask), torch.from_numpy(label), plan.label_values[1:], None)
            scores[name].append([100 * compute_dice(mask, label), np.mean([row.scores["hd95"] for row in rows])])
    for name, values in scores.items():
        print("Result:", name, "Dice {:.2f}, 95HD {:.2f}".format(*np.mean(values, axis=0)))
