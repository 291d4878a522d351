"""The paragraph of `report.html` that describes a run as a paper's methods section does."""

from collections.abc import Iterable, Mapping
from typing import Any

from common.metrics.aggregation import Summary

MONAI_REFERENCE = (
    "Cardoso et al. MONAI: An open-source framework for deep learning in healthcare. arXiv:2211.02701, 2022."
)
PYTORCH_REFERENCE = "Paszke et al. PyTorch: An Imperative Style, High-Performance Deep Learning Library. NeurIPS 2019."
SOFTWARE_SENTENCE = (
    "Segmentation used semiseg {semiseg} with MONAI {monai} [1], PyTorch {torch} [2] and Python {python}."
)
NETWORK_NAMES = {
    "vnet": "V-Net",
    "resvnet": "residual V-Net",
    "unet": "U-Net",
    "light": "LightNet",
    "strided": "StridedNet",
    "resnet18": "U-Net with a ResNet-18 encoder",
}
NORMALIZATION_NAMES = {"zscore": "z-scored", "zscore_once": "z-scored", "minmax": "scaled to 0–1"}


def create_methods_paragraph(summary: Summary, settings: Mapping[str, Any]) -> tuple[str, list[str]]:
    """Return the paragraph for a run's `summary` and `settings`, and the references that it cites by number."""
    references = [MONAI_REFERENCE, PYTORCH_REFERENCE, *filter(None, [summary.get("citation")])]
    sentences = [
        SOFTWARE_SENTENCE.format(**summary["versions"]),
        *_describe_model(settings["plan"]),
        *(_describe_training(summary, settings) if "training_cases" in summary else []),
        *_describe_scoring(summary, settings["plan"]),
    ]
    return " ".join(sentences), references


def _format_size(values: Iterable[float]) -> str:
    return " × ".join(f"{value:.3g}" if isinstance(value, float) else str(value) for value in values)


def _describe_model(plan: Mapping[str, Any]) -> list[str]:
    steps = []
    if plan["spacing"]:
        steps.append(f"resampled to {_format_size(step * plan['coarsening'] for step in plan['spacing'])} mm")
    elif plan["coarsening"] > 1:
        steps.append(f"downsampled by a factor of {plan['coarsening']:.3g}")
    if window := plan["intensity_window"]:
        steps.append("clipped to intensities from {:g} to {:g}".format(*window))
    if plan["normalization"] in NORMALIZATION_NAMES:
        steps.append(NORMALIZATION_NAMES[plan["normalization"]])
    networks = [NETWORK_NAMES.get(name, "custom network") for name in plan["networks"]]
    names = " and ".join(dict.fromkeys(networks))
    model = f"an ensemble of {len(networks)} networks ({names})" if networks[1:] else f"a {names}"
    return [
        *([f"Scans were {' and '.join(steps)}."] if steps else []),
        f"The model was {model}, in {len(plan['patch_size'])}D, with an input size of "
        f"{_format_size(plan['patch_size'])} in training.",
    ]


def _describe_training(summary: Summary, settings: Mapping[str, Any]) -> list[str]:
    counts, method = summary["training_cases"], summary["method"] + (" [3]" if summary.get("citation") else "")
    if summary["labels_only"]:
        data = f"on labels only, with {counts['labeled']} labelled scans, as the baseline of {method}"
    else:
        data = f"with {method} on {counts['labeled']} labelled and {counts['unlabeled']} unlabelled scans"
    start = "pretrained encoder" if settings.get("encoder_weights") else "random"
    start = "pretrained" if settings["weights"] else start
    iteration = f"iteration {summary['iteration']}"
    recipe_note = ", which departs from the method's published procedure" * (settings["recipe"] in ("fast", "demo"))
    is_pasted = settings.get("paste_source") == "labeled" and not summary["labels_only"]
    teachers = "two teachers" if settings.get("teachers") == "both" else "one teacher"
    return [
        f"It was trained from {start} weights {data}.",
        *[f"It had {teachers}, and boxes of labelled patches were pasted into the unlabelled ones."] * is_pasted,
        f"Training used seed {settings['seed']} and the recipe “{settings['recipe']}”{recipe_note}.",
        f"The weights are those of {iteration}, which had the best Dice on {counts['validation']} validation scans."
        if counts["validation"]
        else f"The weights are those of the last iteration, number {summary['iteration']}.",
    ]


def _describe_scoring(summary: Summary, plan: Mapping[str, Any]) -> list[str]:
    postprocessing = {
        False: "",
        "auto": ", and small, uncertain components of connected structures were removed",
    }.get(summary["largest_component"], ", and the largest connected component was kept")
    inference = f"with sliding windows (protocol “{summary['protocol']}”)"
    if plan["patching"] == "resize":
        inference = "from images resized to the input size"
    if weight := plan.get("slice_smoothing"):
        inference += f", with a weight of {weight:g} on each neighbouring slice"
    scans = "held-out scans"
    if summary.get("is_transductive"):
        scans = "scans that the model had seen in training without their labels"
    return [
        f"Masks were predicted {inference}{postprocessing}.",
        "Dice, Jaccard, the 95th-percentile Hausdorff distance and the average surface distance "
        f"(in {'mm' if summary['unit'] == 'mm' else 'voxels'}) were computed on the native grids of "
        f"{scans} (n = {summary['num_cases']}).",
    ]
