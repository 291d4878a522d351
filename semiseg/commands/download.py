"""Downloading the public datasets that need no registration."""

import hashlib
import shutil
import tarfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from http.client import HTTPException
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np

from common.base.errors import InputError
from common.base.output_directory import PARTIAL_PREFIX, create_directories, require_empty_directory

Cases = Iterator[tuple[str, np.ndarray, np.ndarray]]  # A name, its image and its label.

# The errors that reading a truncated or unrelated archive raises.
_READ_ERRORS = OSError, ValueError, LookupError, TypeError, EOFError, zlib.error, tarfile.TarError, zipfile.BadZipFile
_RETRY_ADVICE = "Nothing was kept. Try again, or download and extract it manually."


def _read_la_cases(root: Path) -> Cases:
    files = {path.parent.name: path for path in root.glob("2018LA_Seg_Training Set/*/mri_norm2.h5")}
    listed = [name for subset in ("train", "test") for name in (root / f"{subset}.list").read_text("utf-8").split()]
    if sorted(listed) != sorted(files):
        raise ValueError(f"its lists name {len(listed)} cases, which are not its {len(files)} scans")
    for name in sorted(files):
        with h5py.File(files[name]) as file:
            yield name, file["image"][()], file["label"][()]


@dataclass(frozen=True)
class ExpectedContent:
    """The number of cases that `read_cases` yields from a dataset's directory, and the SHA-256 of their voxels."""

    read_cases: Callable[[Path], Cases]
    case_count: int
    voxel_digest: str


@dataclass(frozen=True)
class DownloadSource:
    """An archive, in which `data_pattern` matches the dataset's directory.

    It is verified by the publisher's `md5` or, if there is none, by its `content`.
    """

    terms: str
    url: str
    data_pattern: str
    md5: str | None = None
    content: ExpectedContent | None = None


SOURCES = {
    "la": DownloadSource(
        terms="LA: 100 MRI volumes of the 2018 Atrial Segmentation Challenge (Xiong et al., Medical Image Analysis "
        "67, 2021), as preprocessed by Yu et al. (github.com/yulequan/UA-MT).\n"
        "Terms: no licence is stated. Use it for research, cite both, and do not redistribute it.",
        url="https://github.com/yulequan/UA-MT/archive/88ed29ad794f877122e542a7fa9505a76fa83515.zip",
        data_pattern="*/data",
        # GitHub generates its archives on demand, so they have no stable checksum.
        content=ExpectedContent(
            _read_la_cases, 100, "a70a4a7dfd53f780001133fd70cef1d740e4dde38a0e166840cde22d3a32441f"
        ),
    ),
    "hippocampus": DownloadSource(
        terms="Hippocampus: 260 labelled MRI volumes from Vanderbilt University Medical Center, task 4 of the Medical "
        "Segmentation Decathlon (Simpson et al., arXiv:1902.09063).\n"
        "Terms: CC BY-SA 4.0. Give credit, and share what you derive from it under the same licence.",
        url="https://msd-for-monai.s3-us-west-2.amazonaws.com/Task04_Hippocampus.tar",  # As in DecathlonDataset.
        md5="9d24dba78a72977dbd1d2e110310f31b",
        data_pattern="Task04_Hippocampus",
    ),
}
MANUAL_DOWNLOADS = {
    "acdc": "Get ACDC from the challenge's site, https://www.creatis.insa-lyon.fr/Challenge/acdc (CC BY-NC-SA 4.0).",
    "pancreas": "Get Pancreas-CT's DICOM files and labels from The Cancer Imaging Archive, "
    "https://www.cancerimagingarchive.net/collection/pancreas-ct (CC BY 3.0).",
}


def download(name: str, folder: str | PathLike[str]) -> Path:
    """Print a public dataset's terms, download it and verify it.

    Args:
        name: la or hippocampus. For acdc and pancreas, the error message says where to get them.
        folder: A new or empty directory.

    Returns:
        The dataset's directory.
    """
    if instructions := MANUAL_DOWNLOADS.get(name.lower()):
        raise InputError(f"semiseg cannot download {name}. {instructions} Give its directory as dataset_dir.")
    if (source := SOURCES.get(name.lower())) is None:
        raise InputError(f"name: expected {' or '.join(SOURCES)}, got {name!r}")
    target = Path(folder).expanduser().absolute()
    require_empty_directory(target)
    print(f"{source.terms}\nFrom {source.url}", flush=True)

    with ExitStack() as rollback, TemporaryDirectory(prefix="semiseg-") as temporary:
        create_directories(target, rollback)  # Fail before the download if this is not possible.
        data = _download_source(source, Path(temporary))
        require_empty_directory(target)  # Minutes may have passed.
        # Moving between disks is a copy, which can fail halfway. The renames that follow it are instant.
        with TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=target) as partial:
            for path in list(Path(shutil.move(data, partial)).iterdir()):
                path.rename(target / path.name)
        rollback.pop_all()
    return target


def _download_source(source: DownloadSource, temporary: Path) -> Path:
    """Download, extract and verify `source`, and return the dataset's directory."""
    from monai.apps import download_url, extractall  # Loads PyTorch, so it is imported after argument validation.

    archive, extracted = temporary / source.url.rsplit("/", 1)[1], temporary / "extracted"
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "No hash value provided")  # The content is checked below.
            download_url(source.url, archive, source.md5, hash_type="md5")
    except (OSError, HTTPException, ValueError, RuntimeError) as error:
        raise InputError(f"{source.url} could not be downloaded ({error}). {_RETRY_ADVICE}") from error
    try:
        extractall(archive, extracted, has_base=False)
        for path in list(extracted.rglob("._*")):  # macOS metadata files, whose names look like scans.
            path.unlink()
        if (data := next(extracted.glob(source.data_pattern), None)) is None:
            raise ValueError(f"it has no directory {source.data_pattern}")
        if source.content:
            _verify_content(source.content, data)
    except _READ_ERRORS as error:
        raise InputError(f"{source.url} did not contain the published dataset ({error}). {_RETRY_ADVICE}") from error
    return data


def _verify_content(expected: ExpectedContent, data: Path) -> None:
    """Hash voxel values instead of bytes, so that the digest is independent of compression."""
    digest, names = hashlib.sha256(), set()
    for name, image, label in expected.read_cases(data):
        names.add(name)
        if image.shape != label.shape:
            raise ValueError(f"{name} has the size {image.shape}, but its label {label.shape}")
        digest.update(f"{name} {image.shape}".encode())
        for array in (image, label):
            digest.update((array + np.float32(0)).astype("<f4").tobytes())  # Adding 0 converts −0 to 0.
    if len(names) != expected.case_count:
        raise ValueError(f"expected {expected.case_count} labelled cases, got {len(names)}")
    if digest.hexdigest() != expected.voxel_digest:
        raise ValueError("its voxel values are not the published ones")
