"""`review.html`: predicted masks over their scans, in ascending order of quality."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from common.base.output_directory import OutputDirectory
from common.inference.predictor import MaskReview
from common.io.geometry import ResamplingGeometry, get_effective_geometry
from common.reports.orientation import get_axis_directions
from common.reports.overlays import Overlay, OverlayInput, draw_overlay
from common.reports.rendering import render_page
from common.schemas.plan import Plan
from common.transforms.preprocessing import Item

REVIEW_FILENAME = "review.html"
MAX_CASES = 2000
# Overlays are nearly all of the page's size. The first cases have one, and one in `SAMPLE_INTERVAL` of the others.
LEADING_OVERLAY_COUNT, SAMPLE_INTERVAL = 200, 25
OVERLAY_HEIGHT = 224
# A mask can be on the wrong structure, so the view keeps at least this fraction of the field of view.
MIN_VIEW_FRACTION = 0.5
# The elements of review_cases.html. A user's text is escaped, so it contains neither a quote nor a tag.
CASE_PATTERN = re.compile(r'<article data-case="([^"]*)" data-quality="([\d.]+)".*?</article>', re.DOTALL)
OVERLAY_PATTERN = re.compile(r'<div class="planes">.*(?=</article>)', re.DOTALL)


@dataclass(frozen=True)
class ReviewEntry:
    """A case on the page. `frame_index` is the frame of a time series that `overlay` and `review` describe."""

    overlay: Overlay
    review: MaskReview
    frame_index: int | None


def create_review_entry(name: str, frames: Sequence[Item], reviews: Sequence[MaskReview], plan: Plan) -> ReviewEntry:
    """Draw the frame of lowest quality. Each of `frames` has its mask as "pred", and a preprocessed "preview"."""
    index = min(range(len(frames)), key=lambda index: reviews[index].quality)
    item, grid = frames[index], frames[index]["grid"]
    affine, _ = get_effective_geometry(plan, item["affine"], item["spacing_mm"])
    spacing = grid.spacing_mm or item["spacing_mm"] or plan.spacing
    mask = _resample_mask(item["pred"], grid)
    case = OverlayInput(name, item["preview"], None, mask, spacing, get_axis_directions(affine, grid), grid)
    overlay = draw_overlay(case, plan.label_values, OVERLAY_HEIGHT, MIN_VIEW_FRACTION)
    return ReviewEntry(overlay, reviews[index], index if len(frames) > 1 else None)


def _resample_mask(mask: np.ndarray, grid: ResamplingGeometry) -> np.ndarray:
    """Return `mask` on the network's `grid`, without PyTorch, which only the predicting thread may use."""
    mask = grid.reorient_array(mask)
    if mask.shape == grid.size:
        return mask
    lengths = zip(mask.shape, grid.size, strict=True)
    return mask[np.ix_(*((2 * np.arange(new) + 1) * old // (2 * new) for old, new in lengths))]


def update_review(directory: OutputDirectory, entries: Sequence[ReviewEntry], plan: Plan) -> None:
    """Write the page of `entries` and the classes of `plan` to `directory`, and keep the cases of earlier runs."""
    path = directory.path / REVIEW_FILENAME
    previous_page = path.read_text(encoding="utf-8") if path.exists() else ""
    class_names = dict(zip(plan.label_values[1:], plan.class_names or [""] * (plan.num_classes - 1), strict=True))
    new_cases = render_page("review_cases.html", entries=entries, class_names=class_names)
    latest = {match[1]: match for text in (previous_page, new_cases) for match in CASE_PATTERN.finditer(text)}
    cases = sorted(latest.values(), key=lambda match: (float(match[2]), match[1]))[:MAX_CASES]
    elements = [
        match[0] if _keeps_overlay(rank, match[1]) else OVERLAY_PATTERN.sub("", match[0])
        for rank, match in enumerate(cases)
    ]
    page = render_page(
        "review.html",
        title="Masks to review",
        cases=elements,
        overlay_count=sum(bool(OVERLAY_PATTERN.search(element)) for element in elements),
        is_full=len(cases) == MAX_CASES,
        class_names=class_names,
    )
    directory.write_text(REVIEW_FILENAME, page)


def _keeps_overlay(rank: int, name: str) -> bool:
    """The sample depends on the `name` and not on the `rank`, so that it survives later updates of the page."""
    return rank < LEADING_OVERLAY_COUNT or zlib.crc32(name.encode()) % SAMPLE_INTERVAL == 0
