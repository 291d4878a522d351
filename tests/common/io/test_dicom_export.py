"""Finding the scans of a PACS export, whose directories mix series, localisers and other objects."""

import os
import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest
from pydicom import uid

from common.base.errors import InputError
from common.datasets.case import list_files
from common.io.dicom import find_dicom_scans, list_dicom_files, read_dicom, read_patient_id
from tests.synthetic_dicom import SAGITTAL, edit_dataset, save_dataset, write_multiframe, write_series

FIRST, SECOND = np.random.default_rng(0).integers(0, 900, (2, 10, 8, 5)).astype(np.int16)
LOCALIZER = {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}


def find_scans(root):
    """Return the path of each scan below `root` by its name, and the warnings as one string."""
    names, warnings = find_dicom_scans(list_files(root))
    return {name.relative_to(root).as_posix(): path for path, name in names.items()}, "\n".join(warnings)


def test_each_series_of_an_export_is_one_scan(tmp_path):
    latin1 = {"SpecificCharacterSet": "ISO_IR 100", "PatientName": "Müller^Jörg", "PatientID": "Jörg7"}
    write_series(tmp_path / "p", FIRST, "A", SeriesNumber=2, SeriesDescription="Schädel 3.0/nativ", **latin1)
    write_series(tmp_path / "p", SECOND, "B", SeriesNumber=3, PatientID="other")
    write_series(tmp_path / "p", FIRST[..., :2], "scout", **LOCALIZER)
    write_series(tmp_path / "localisers", FIRST, "top", SeriesDescription="Topogram 0.6")
    save_dataset(tmp_path / "p" / "report", SOPClassUID=uid.BasicTextSRStorage, Modality="SR")
    save_dataset(tmp_path / "p" / "contours", SOPClassUID=uid.RTStructureSetStorage)
    save_dataset(
        tmp_path / "dose" / "screen", FIRST[..., 0], SOPClassUID=uid.SecondaryCaptureImageStorage, Modality="CT"
    )
    save_dataset(tmp_path / "DICOMDIR", SOPClassUID=uid.MediaStorageDirectoryStorage)
    (tmp_path / "README").write_text("Exported by the archive")

    scans, warnings = find_scans(tmp_path)
    assert list(scans) == ["p/series2_Schädel_3_0_nativ", "p/series3"]
    for path, expected, patient_id in zip(scans.values(), (FIRST, SECOND), ("Jörg7", "other"), strict=True):
        np.testing.assert_array_equal(read_dicom(path).array, expected)
        assert read_patient_id(path) == patient_id
    for text in ("scout0", "top0", "screen", "report", "Basic Text SR", "DICOMDIR", " more: "):
        assert text in warnings


@pytest.mark.parametrize(
    "attributes",
    [
        LOCALIZER | {"SeriesInstanceUID": "1.2.3"},
        {"SeriesInstanceUID": "1.2.3", "ImageOrientationPatient": list(SAGITTAL)},
        {"ImageOrientationPatient": list(SAGITTAL)},
    ],
)
def test_a_localiser_inside_or_beside_a_series_is_skipped(tmp_path, attributes):
    write_series(tmp_path / "p", FIRST, SeriesInstanceUID="1.2.3", PatientID="P1")
    write_series(tmp_path / "p", SECOND[..., :1], "A_scout", **attributes)
    scans, warnings = find_scans(tmp_path)
    assert scans == {"p": tmp_path / "p"}
    assert "A_scout0: a localiser" in warnings
    assert read_patient_id(scans["p"]) == "P1"
    np.testing.assert_array_equal(read_dicom(scans["p"]).array, FIRST)


def test_a_dataset_of_only_localisers_is_read(tmp_path):
    write_series(tmp_path / "p", FIRST[..., :1], **LOCALIZER)
    assert find_scans(tmp_path) == ({"p": tmp_path / "p"}, "")
    np.testing.assert_array_equal(read_dicom(tmp_path / "p").array, FIRST[..., :1])


def test_multiframe_files_are_named_by_their_stems_unless_alone(tmp_path):
    expected = {
        "alone": write_multiframe(tmp_path / "alone" / "image.dcm", FIRST).parent,
        "images/1.2.30": write_multiframe(tmp_path / "images" / "1.2.30", FIRST),
        "images/mr": write_multiframe(tmp_path / "images" / "mr.dcm", SECOND),
    }
    assert find_scans(tmp_path) == (expected, "")
    np.testing.assert_array_equal(read_dicom(expected["images/mr"]).array, SECOND)


def test_series_with_equal_descriptions_have_distinct_names_that_survive_renaming(tmp_path):
    paths = write_series(tmp_path, FIRST, "A", SeriesNumber=1) + write_series(tmp_path, SECOND, "B", SeriesNumber=1)
    before = {name: read_dicom(path).array.sum() for name, path in find_scans(tmp_path)[0].items()}
    for index, path in enumerate(reversed(paths)):
        path.rename(tmp_path / str(index))
    assert {name: read_dicom(path).array.sum() for name, path in find_scans(tmp_path)[0].items()} == before
    assert sorted(before.values()) == sorted([FIRST.sum(), SECOND.sum()])


def test_a_corrupt_file_among_several_series_is_reported(tmp_path):
    write_series(tmp_path, FIRST, "A", SeriesNumber=1)
    path = write_series(tmp_path, SECOND, "B", SeriesNumber=2)[-1]
    path.write_bytes(path.read_bytes()[:140])
    with pytest.raises(InputError, match=r"B4: .*truncated or corrupt"):
        read_dicom(find_scans(tmp_path)[0]["B4"])


def test_a_file_of_the_only_series_in_its_directory_is_a_2d_image(tmp_path):
    np.testing.assert_array_equal(read_dicom(write_series(tmp_path, FIRST)[2]).array, FIRST[..., 2:3])


def test_each_header_is_parsed_once_until_its_file_changes(tmp_path, monkeypatch):
    first, second = write_series(tmp_path, FIRST, "A"), write_series(tmp_path, SECOND, "B")
    edit_dataset(write_series(tmp_path, FIRST, "C")[0], PatientID="P1")
    parsed, read_dataset = [], pydicom.dcmread

    def record_and_read(file, **options):
        parsed.append(Path(file.name).name)
        return read_dataset(file, **options)

    monkeypatch.setattr(pydicom, "dcmread", record_and_read)
    for path in find_scans(tmp_path)[0].values():
        read_dicom(path)
        read_patient_id(path)
    assert sorted(parsed) == sorted(path.name for path in tmp_path.iterdir())
    first[4].write_bytes(second[4].read_bytes())
    assert list_dicom_files(first[0]) == first[:4]


@pytest.mark.skipif(sys.platform != "linux", reason="Other file systems require UTF-8 names")
def test_latin1_file_names_are_read(tmp_path):
    directory = tmp_path / os.fsdecode("Müller".encode("latin-1"))
    write_series(directory, FIRST)
    np.testing.assert_array_equal(read_dicom(directory).array, FIRST)
