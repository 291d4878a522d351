"""Stores the labels that annotators submit, and writes the masks that the server returns."""

import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from PIL import ImageColor

from common.base.errors import InputError
from common.base.output_directory import create_timestamped_directory
from common.datasets.case import Case
from common.datasets.loading import load_case
from common.io.image import Segment
from common.io.label_info import parse_segment_names
from common.io.writers import write_nifti, write_seg_nrrd
from common.reports.overlays import get_class_color
from semiseg.label.classes import convert_label_to_classes
from semiseg.label.studies import Studies, group_files_by_study


def write_named_label(path: Path, submitted: Case, label_info: object, names: Sequence[str]) -> None:
    """Validate the `submitted` label, and write it to `path` as a self-describing NRRD file with the class `names`.

    `label_info` is the client's list of segments, for a label whose file names none.
    """
    source = f"The label of {submitted.name}"
    try:
        loaded = load_case(submitted)
    except InputError as error:
        raise InputError(str(error).replace(str(submitted.label), source)) from error
    assert loaded.label is not None
    segment_names = loaded.names or parse_segment_names(label_info, source)
    classes = convert_label_to_classes(loaded.label, segment_names, names, source)
    colors = (ImageColor.getrgb(get_class_color(index)) for index in range(len(names)))
    write_seg_nrrd(path, classes, loaded.affine, list(map(Segment, count(1), names, colors)))


def archive_label(studies: Studies, study: str, tag: str, record: Mapping[str, object]) -> None:
    """Move the label of `study` under `tag`, with MONAI Label's `record` of it, to a new archive directory."""
    if labels := group_files_by_study(studies.labels.with_name(tag)).get(study):
        directory = create_timestamped_directory(studies.state_directory / "replaced")
        (directory / f"{study}.json").write_text(json.dumps({"tag": tag, **record}, indent=1), encoding="utf-8")
        for label in labels:
            shutil.copy2(label, directory)  # Not moved: it may be a relative link.
            label.unlink()


def write_response_mask(classes: np.ndarray, scan: Path, affine: np.ndarray | None, suffix: str) -> Path:
    """Write `classes` to a temporary file with `suffix`, aligned with `scan`, whose affine is `affine`.

    Slicer requests NRRD, and gets the geometry that ITK gives the scan.
    """
    with tempfile.NamedTemporaryFile(suffix=suffix, delete=False) as file:
        path = Path(file.name)
    with tempfile.TemporaryDirectory() as directory:
        nifti_path = path if suffix in (".nii.gz", ".nii") else Path(directory, "mask.nii")
        write_nifti(nifti_path, classes, scan, affine)
        if nifti_path != path:
            sitk.WriteImage(sitk.ReadImage(nifti_path), path, useCompression=True, compressionLevel=1)
    return path
