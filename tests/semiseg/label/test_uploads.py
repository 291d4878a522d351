"""An upload must be a self-contained image in the format of its suffix."""

import gzip
import io

import h5py
import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from common.base.errors import InputError
from semiseg.label.uploads import save_upload
from tests.studies import MARKER, METAIMAGE_HEADER, NRRD_HEADER

VOXELS = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)


def upload_bytes(filename, content):
    with save_upload(filename, io.BytesIO(content)) as path:
        return path, path.read_bytes()


@pytest.mark.parametrize(
    ("suffix", "header"),
    [
        (".nrrd", NRRD_HEADER + "data file: {}\n\n"),
        (".seg.nrrd", NRRD_HEADER + "DataFile: {}\n"),
        (".nrrd", (NRRD_HEADER + "DATA FILE: {}\n\n").replace("\n", "\r\n")),
        (".nrrd", NRRD_HEADER + "# comment\rdata file: {}\n\n"),
        (".nrrd", NRRD_HEADER + "data file: LIST 3\n{}\n"),
        (".nrrd", NRRD_HEADER + "# comment\n" * 20_000 + "data file: {}\n\n"),
        (".mha", METAIMAGE_HEADER + "ElementDataFile = {}\n"),
        (".mha", METAIMAGE_HEADER + "\n  ElementDataFile: {}\n"),
        (".mha", METAIMAGE_HEADER + "ElementDataFile = LIST\n{0}\n{0}\n"),
        (".mha", METAIMAGE_HEADER + "Comment = ElementDataFile = LOCAL\nElementDataFile = {}\n"),
        (".mha", METAIMAGE_HEADER + "Comment\nElementDataFile = LOCAL\nElementDataFile = {}\n"),
    ],
    ids=lambda value: value[:5],
)
def test_a_header_that_names_a_data_file_is_rejected(tmp_path, suffix, header):
    (marker := tmp_path / "marker.raw").write_bytes(MARKER)
    (path := tmp_path / f"scan{suffix}").write_bytes(header.format(marker).encode())
    assert sitk.GetArrayFromImage(sitk.ReadImage(path)).tobytes() == MARKER
    with pytest.raises(InputError, match="names another file"):
        upload_bytes(path.name, path.read_bytes())


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".png", ".nrrd", ".mha"])
def test_content_in_another_format_is_rejected(tmp_path, suffix):
    with h5py.File(hdf5 := io.BytesIO(), "w") as file:
        file["image"] = h5py.ExternalLink(str(tmp_path / "marker.h5"), "image")
    contents = [hdf5.getvalue(), nibabel.Nifti1Pair(VOXELS, np.eye(4)).header.binaryblock, b""]
    contents += [f"{NRRD_HEADER}data file: marker.raw\n\n".encode()] * (suffix != ".nrrd")
    contents += [f"{METAIMAGE_HEADER}ElementDataFile = marker.raw\n".encode()] * (suffix != ".mha")
    for content in [*contents, *map(gzip.compress, contents)]:
        with pytest.raises(InputError, match="not in the format of its suffix"):
            upload_bytes(f"scan{suffix}", content)


@pytest.mark.parametrize("filename", ["a.nhdr", "a.mhd", "a.h5", "a.hdr", "a.zip", "meta.info", "", None])
def test_other_suffixes_are_rejected(filename):
    with pytest.raises(InputError, match="one of the suffixes"):
        upload_bytes(filename, NRRD_HEADER.encode())


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".png", ".nrrd", ".seg.nrrd", ".mha"])
def test_a_self_contained_image_is_saved_under_a_temporary_name(tmp_path, suffix, is_compressed):
    image = sitk.GetImageFromArray(VOXELS[0] if suffix == ".png" else VOXELS)
    image.SetMetaData("Segment0_Name", "data file: liver")
    sitk.WriteImage(image, source := tmp_path / f"scan{suffix}", is_compressed)
    path, content = upload_bytes(f"../scan{suffix.upper()}", source.read_bytes())
    assert (path.name, content) == (f"upload{suffix.removeprefix('.seg')}", source.read_bytes())
    assert not path.parent.exists()


@pytest.mark.parametrize("image_class", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_big_endian_nifti_is_accepted(image_class):
    content = image_class(VOXELS, np.eye(4), image_class.header_class(endianness=">")).to_bytes()
    assert upload_bytes("scan.nii", content)[1] == content
