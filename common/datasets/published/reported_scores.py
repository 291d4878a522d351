"""The Dice that the two papers report, and which runs are comparable with it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

_MCF, _AD_MT = "MCF paper (CVPR 2023)", "AD-MT paper (ECCV 2024)"
_FIVE_FOLDS = "The mean of five folds, where this run is one."
_FOUR_FOLDS = "The mean of four folds, where this run is one."
_ON_TEST = "From the checkpoint that scored best on the test cases, which semiseg never uses for model selection."
_ON_VALIDATION = "From the checkpoint that scored best on the validation cases."
_BASELINE = "Labelled cases only"

CAVEATS = {
    "LA": "The scans were cropped around their labels, so these figures do not carry over to whole scans.",
    "Pancreas-CT": "This run leaves out scans 25 and 70, which their owners withdrew as copies of scan 2. The scans "
    "were cropped around their labels, so these figures do not carry over to whole scans.",
}


class ReportedScore(NamedTuple):
    """A mean Dice score from a paper, with its source and any caveat."""

    method: str
    dice: float
    source: str
    note: str = ""


def _list_ad_mt_scores(baseline: float, dice: float, note: str) -> list[ReportedScore]:
    return [ReportedScore("AD-MT", dice, _AD_MT, note), ReportedScore(_BASELINE, baseline, _AD_MT)]


def _list_mcf_scores(baseline: float, dice: float, note: str) -> list[ReportedScore]:
    return [ReportedScore("MCF", dice, _MCF, note), ReportedScore(_BASELINE, baseline, _MCF, note)]


# By dataset, split and number of labelled patients.
_REPORTED_SCORES = {
    ("LA", "standard", 4): _list_ad_mt_scores(0.5255, 0.8963, _ON_TEST),
    ("LA", "standard", 8): _list_ad_mt_scores(0.8274, 0.9055, _ON_TEST),
    ("LA", "standard", 16): [ReportedScore("MCF", 0.9049, _MCF, "From the ablations, apparently on this one split.")],
    ("LA", "folds", 16): _list_mcf_scores(0.8334, 0.8871, _FIVE_FOLDS),
    ("ACDC", "standard", 3): _list_ad_mt_scores(0.4783, 0.8875, _ON_VALIDATION),
    ("ACDC", "standard", 7): _list_ad_mt_scores(0.7941, 0.8946, _ON_VALIDATION),
    ("Pancreas-CT", "standard", 6): _list_ad_mt_scores(0.5560, 0.8021, _ON_TEST),
    ("Pancreas-CT", "standard", 12): _list_ad_mt_scores(
        0.7238, 0.8261, f"{_ON_TEST} Its last checkpoint scored 0.7784."
    ),
    ("Pancreas-CT", "folds", 12): _list_mcf_scores(0.6418, 0.7500, _FOUR_FOLDS),
}


def find_reported_scores(
    benchmark: Mapping[str, Any] | None, num_labeled: int | None, protocol: str | None
) -> list[ReportedScore]:
    """Return the scores reported for the same `benchmark` split, `num_labeled` and `protocol`, if there are any."""
    if not benchmark or num_labeled is None or protocol != "paper":
        return []
    dataset, fold = benchmark["dataset"], benchmark.get("fold")
    splits = [benchmark["split"] if fold is None else "folds"]
    if dataset == "LA" and not fold:  # Its standard split is its fold 0.
        splits = ["standard", "folds"]
    return [score for split in splits for score in _REPORTED_SCORES.get((dataset, split, num_labeled), [])]
