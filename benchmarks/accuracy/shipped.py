"""The shipped weights on their test cases: each protocol and precision, and the README's picture."""

import json
import tempfile
from pathlib import Path

import nibabel
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LightSource, ListedColormap, to_rgb
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter

import semiseg
from common.datasets.index import index_dataset
from common.datasets.splitting import SplitOptions, split_cases
from common.reports.overlays import get_class_color
from common.schemas.results import SUMMARY_FILENAME, read_run

RECORD = Path(__file__).with_name("shipped.json")
PICTURE = Path(__file__).parents[2] / "docs" / "shipped.png"
DATASET_DIRECTORIES = {"admt_acdc": "ACDC", "mcf_la": "LA"}
EVALUATION_SETTINGS: list[dict[str, object]] = [
    {"protocol": "fast", "precision": "bfloat16"},
    {"protocol": "fast", "precision": "float32"},
    {"protocol": "paper", "precision": "bfloat16"},
    {"protocol": "paper", "precision": "bfloat16", "largest_component": False},
]
SLICES = 4


def evaluate_shipped(data: str) -> None:
    """Record the shipped weights' scores, and draw their masks of each dataset's first test case.

    Args:
        data: The directory that holds LA and ACDC.
    """
    scores, shown = [], {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, directory in DATASET_DIRECTORIES.items():
            bundle, root = semiseg.copy_bundle(name, Path(scratch, name)), Path(data, directory).expanduser()
            runs = [semiseg.evaluate(bundle, dataset_dir=root, **way) for way in EVALUATION_SETTINGS]
            for way, run in zip(EVALUATION_SETTINGS, runs, strict=True):
                scores.append(
                    {"bundle": name, **way, "mean": json.loads((run / SUMMARY_FILENAME).read_text("utf-8"))["mean"]}
                )
            case = split_cases(index_dataset(root), SplitOptions()).test[0]
            (mask,) = semiseg.predict(bundle, dataset_dir=case.image).glob("*.nii.gz")
            dice = np.mean([row.dice for row in read_run(runs[0]).rows if row.case == case.name])
            shown[name] = np.asarray(nibabel.Nifti1Image.from_filename(mask).dataobj), f"Dice {100 * dice:.1f}"
    RECORD.write_text(json.dumps(scores, indent=1) + "\n", encoding="utf-8")

    figure = Figure(figsize=(8, 2.1), dpi=130, layout="constrained")
    heart, atrium = figure.subplots(1, 2, width_ratios=(3, 1.2))
    _draw_slices(heart, shown["admt_acdc"][0].T)  # Its HDF5 files hold the slices first.
    heart.set_title(f"Ventricles and myocardium from 7 labelled patients: {shown['admt_acdc'][1]}", fontsize=9)
    _draw_surface(atrium, shown["mcf_la"][0])
    atrium.set_title(f"Left atrium from 16: {shown['mcf_la'][1]}", fontsize=9)
    for axes in (heart, atrium):
        axes.set_axis_off()
    figure.savefig(PICTURE, metadata={"Software": None})


def _crop_mask(mask: np.ndarray, margin: int = 4) -> np.ndarray:
    box = tuple(slice(along.min(), along.max() + 1) for along in mask.nonzero())
    return np.pad(mask[box], [(margin, margin)] * 2 + [(0, 0)])


def _draw_slices(axes: Axes, mask: np.ndarray) -> None:
    """Masks only, since the scans may not be passed on."""
    mask = _crop_mask(mask)
    planes = np.linspace(0, mask.shape[2] - 1, SLICES + 2).round().astype(int)[1:-1]
    colors = ListedColormap(["white", *map(get_class_color, range(3))])
    axes.imshow(np.hstack([mask[..., plane].T for plane in planes]), cmap=colors, vmax=3, interpolation="nearest")


def _draw_surface(axes: Axes, mask: np.ndarray) -> None:
    inside = gaussian_filter(_crop_mask(mask).astype(float), 1) > 0.5
    heights = gaussian_filter(np.where(inside, np.arange(inside.shape[2]), 0).max(axis=2).astype(float), 1.2).T
    light = 0.35 + 0.65 * LightSource().hillshade(heights)
    axes.imshow(np.where(inside.any(axis=2).T[..., None], light[..., None] * to_rgb(get_class_color(0)), 1))
