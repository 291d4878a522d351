"""Discovery of the source files below a directory, and their classification as scans or masks."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import nibabel

from common.base.errors import InputError
from common.datasets.case import get_case_name
from common.datasets.mask_detection import is_mask_like
from common.io.image import MASK_WORD_PATTERN
from common.io.readers import HDF5_SUFFIXES, get_suffix, read_image

ROLE_PATTERN = rf"(?:{MASK_WORD_PATTERN}|images?|imgs?|imaging|scans?|volumes?|vol)"
SUBSET_SUFFIX_PATTERN = r"[_-]?(?:tr|ts|va|val)?"
ROLE_DIRECTORY_PATTERN = rf"{ROLE_PATTERN}{SUBSET_SUFFIX_PATTERN}|(?:un)?label+ed"
SUBSET_PATTERNS = {
    "test": rf"{ROLE_PATTERN}[_-]?ts|test(?:ing)?",
    "validation": rf"{ROLE_PATTERN}va|val(?:id|idation)?",
    "training": rf"{ROLE_PATTERN}[_-]?tr|train(?:ing)?",
}

# A number after one of these words counts the mask files of one class. After any other, as in rib_2, it names a class.
INSTANCE_WORD_PATTERN = (
    r"masks?|segs?|segmentations?|lesions?|tumou?rs?|nodules?|nodes?|mets?|metastas[ie]s|mass|cysts?|polyps?|instance"
)
PROBED_FILE_COUNT = 5

PairingKey = tuple[str, ...]


def get_pairing_key(name: str) -> PairingKey:
    """Split `name` into words without "image", "label" and their synonyms, so that a scan and its mask match."""
    words = re.split(r"[/_\-. ]+", unicodedata.normalize("NFC", name).casefold())
    return tuple(filter(None, (re.sub(rf"^{ROLE_PATTERN}(?=\d|$)", "", word) for word in words)))


def _has_word(text: str, pattern: str) -> bool:
    return bool(re.search(rf"(?:^|[_\-. ])(?:{pattern})(?:[_\-. \d]|$)", text, re.IGNORECASE))


def infer_subset(directories: Iterable[str]) -> str | None:
    """Return the subset that a name in `directories` declares, such as "test" for imagesTs."""
    return next((key for name in directories for key in SUBSET_PATTERNS if _has_word(name, SUBSET_PATTERNS[key])), None)


@dataclass(frozen=True)
class SourceFile:
    """An image file or a DICOM directory.

    Attributes:
        full_name: The path relative to the dataset root, without its suffix.
        name: `full_name` without role directories such as images/ and labels/.
        is_mask: None if the path does not determine it.
        mask_directory: The name of the directory that identifies it as a mask, if any.
        structure: The structure that a mask shows, if `name` does not contain it.
    """

    path: Path
    full_name: str
    name: str
    is_mask: bool | None
    mask_directory: str = ""
    structure: str | None = None

    @cached_property
    def key(self) -> PairingKey:
        return get_pairing_key(self.name)

    @cached_property
    def directory_key(self) -> PairingKey:
        return get_pairing_key(self.name.rpartition("/")[0])

    @property
    def file_key(self) -> PairingKey:
        return self.key[len(self.directory_key) :]

    @property
    def filename_words(self) -> PairingKey:
        """The words of the file name that are not in the directory name."""
        return tuple(word for word in self.file_key if word not in self.directory_key)

    @cached_property
    def subset(self) -> str | None:
        return infer_subset(self.full_name.split("/")[:-1])

    @cached_property
    def instance_group(self) -> str | None:
        """The `full_name` without a final instance number, if it then ends in a word such as "mask" or "lesion"."""
        pattern = rf"((?:.*[/_\-. ])?(?:{INSTANCE_WORD_PATTERN}))(?:[_\-. ]*\(?\d+\)?)?"
        return match[1] if (match := re.fullmatch(pattern, self.full_name.casefold())) else None

    def has_mask_content(self) -> bool | None:
        """Classify by voxel values. Return None if they are constant, or unreadable: loading reports that error."""
        try:
            array = read_image(self.path, "image").array
        except InputError:
            return None
        return bool(is_mask_like(array)) if array.min() != array.max() else None

    def is_volume(self) -> bool:
        """Return whether the file is readable and has several slices."""
        try:
            return min((*read_image(self.path, "image").array.shape, 1)[:3]) > 1
        except InputError:
            return False


def find_sources(root: Path, files: Sequence[Path], dicom_scans: Mapping[Path, Path] | None = None) -> list[SourceFile]:
    """Find and classify the image files among `files`, which are below `root`, and the `dicom_scans`.

    `dicom_scans` maps the path of each DICOM scan to the virtual path from which it is named.
    """
    paths = {file: file for file in files if get_suffix(file)} | dict(dicom_scans or {})
    stems = {path.stem for path in paths}
    retained = [path for path in sorted(paths) if not (is_auxiliary(path, stems) or is_cine_series(path))]
    sources = [replace(classify_source(paths[path], root), path=path) for path in retained]
    return _detect_masks(_verify_mask_directories(sources))


def classify_source(path: Path, root: Path) -> SourceFile:
    """Classify `path` as a scan or a mask by its name and its directories below `root`."""
    *directories, stem = (full_name := get_case_name(path, root)).split("/")
    retained = [name for name in directories if not re.fullmatch(ROLE_DIRECTORY_PATTERN, name, re.IGNORECASE)]
    if directories[-2:] == ["labels", "final"]:
        retained.pop()
    # The innermost role directory takes precedence.
    role = next((name for name in directories[::-1] if _has_word(name, ROLE_PATTERN + SUBSET_SUFFIX_PATTERN)), "")
    mask_directory = role if _has_word(role, rf"(?:{MASK_WORD_PATTERN}){SUBSET_SUFFIX_PATTERN}") else ""
    is_mask = True if mask_directory or _is_named_as_mask(path) else False if role else None
    return SourceFile(path, full_name, "/".join([*retained, stem]), is_mask, mask_directory)


def _is_named_as_mask(path: Path) -> bool:
    return _has_word(get_case_name(path), MASK_WORD_PATTERN) or get_suffix(path) == ".seg.nrrd"


def is_auxiliary(path: Path, stems: set[str]) -> bool:
    """Return whether `path` is a MONAI Label draft, or one slice of a volume in `stems`."""
    tag, labels = path.parent.name, path.parent.parent
    is_tagged = labels.name == "labels" and ((labels / "final").is_dir() or (labels / "original").is_dir())
    is_slice = (match := re.fullmatch(r"(.+)_slice_\d+\.h5", path.name)) and match[1] in stems
    return bool((is_tagged and tag != "final") or is_slice)


def is_cine_series(path: Path) -> bool:
    """Return whether `path` is a time series with the name that ACDC gives it, such as patient001_4d.nii.gz."""
    if not re.fullmatch(r"patient\d+_4d\.nii(?:\.gz)?", path.name, re.IGNORECASE):
        return False
    with suppress(Exception):  # Each kind of corruption raises another exception, and no such file is needed.
        return max(nibabel.Nifti1Image.from_filename(path).shape[3:], default=1) > 1
    return True


def _verify_mask_directories(sources: Sequence[SourceFile]) -> list[SourceFile]:
    """Remove the role of each directory that has a mask word in its name but contains scans, such as to_label/.

    A directory with a plain name such as labels/ or train_masks/ keeps its role, unless no scan is outside it.
    """
    has_scans = not all(source.is_mask for source in sources)
    groups = defaultdict(list)  # p1_seg/ and p2_seg/ are one group.
    for source in sources:
        words = get_pairing_key(re.sub(ROLE_PATTERN + r"(?:tr|ts|va)$", "", source.mask_directory.casefold()))
        is_plain = all(word in ("tr", "ts", "va", "ground", "truth") or infer_subset([word]) for word in words)
        if source.mask_directory and not (is_plain and has_scans) and not _is_named_as_mask(source.path):
            groups[re.sub(r"\d+", "", source.mask_directory)].append(source)
    undetermined: set[SourceFile] = set()
    for group in groups.values():
        if any(source.has_mask_content() is False for source in {*group[: PROBED_FILE_COUNT - 1], group[-1]}):
            undetermined.update(group)
    return [
        replace(source, is_mask=None, mask_directory="") if source in undetermined else source for source in sources
    ]


def _starts_with_mask(sources: Sequence[SourceFile]) -> bool:
    return next((is_mask for source in sources if (is_mask := source.has_mask_content()) is not None), False)


def _detect_masks(sources: Sequence[SourceFile]) -> list[SourceFile]:
    """Classify by content the files whose location suggests a mask: x_liver beside x, or patient/liver."""
    scan_keys = {source.key for source in sources if not source.is_mask}
    directory_counts = Counter(source.directory_key[:1] for source in sources)
    filename_counts = Counter(source.filename_words for source in sources)

    def get_structure_key(source: SourceFile) -> PairingKey:
        for length in range(len(source.key) - 1, 0, -1):
            if source.key[:length] in scan_keys:
                return source.key[length:]
        words = source.filename_words
        is_structure = filename_counts[words] > 1 or not re.search(r"\d", "".join(words)) or source.instance_group
        return words if source.directory_key and directory_counts[source.directory_key[:1]] > 1 and is_structure else ()

    groups, masks = defaultdict(list), set()
    for source in sources:
        is_candidate = source.is_mask is None and get_suffix(source.path) not in (None, *HDF5_SUFFIXES)
        if is_candidate and (key := get_structure_key(source)):
            groups[key].append(source)
    for group in groups.values():
        # One scan excludes its whole group, so that not every scan is decoded. An empty file among masks is a mask.
        # With two top directories, as in ct/p1/x and manual/p1/x, the masks may be in either.
        is_across_roots = len({re.sub(r"\d+", "", source.full_name.partition("/")[0]) for source in group}) == 2
        if _starts_with_mask(group) or (is_across_roots and _starts_with_mask(group[::-1])):
            masks |= {source for source in group if source.has_mask_content() is not False}
    return [replace(source, is_mask=bool(source.is_mask or source in masks)) for source in sources]
