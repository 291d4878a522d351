"""Every download here comes from a server on loopback."""

import hashlib
import io
import json
import os
import struct
import tarfile
import tempfile
import threading
import zipfile
from dataclasses import replace
from gzip import compress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
from monai.apps import DecathlonDataset

from common.base.errors import InputError
from semiseg.commands import download as downloading
from semiseg.commands.download import download

REAL_SOURCES = dict(downloading.SOURCES)
IMAGE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
LABEL = (IMAGE > 11).astype(np.uint8)
SCAN = "UA-MT-0/data/2018LA_Seg_Training Set/{}/mri_norm2.h5"
TASK = "Task04_Hippocampus"


def compute_digest(*names):
    values = struct.pack("<48f", *range(24), *[0] * 12, *[1] * 12)
    return hashlib.sha256(b"".join(f"{name} (2, 3, 4)".encode() + values for name in names)).hexdigest()


LA_CONTENT = replace(REAL_SOURCES["la"].content, case_count=2, voxel_digest=compute_digest("A", "B"))


def encode_hdf5(image=IMAGE, label=LABEL):
    with h5py.File(content := io.BytesIO(), "w") as file:
        file["image"], file["label"] = image, label
    return content.getvalue()


def create_la_archive(changes=None):
    files = {SCAN.format(name): encode_hdf5() for name in "AB"} | {"UA-MT-0/code/train.py": b"code"}
    files |= {"UA-MT-0/data/train.list": b"B\r\n", "UA-MT-0/data/test.list": b"A\n"} | (changes or {})
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            if data is not None:
                archive.writestr(name, data)
    return content.getvalue()


def create_hippocampus_archive(changes=None):
    image, label = (compress(nibabel.Nifti1Image(array, np.eye(4)).to_bytes()) for array in (IMAGE, LABEL))
    index = {"training": [{"image": f"./imagesTr/{name}.nii.gz"} for name in "ba"]}
    files = {"dataset.json": json.dumps(index).encode(), "imagesTs/c.nii.gz": image, "imagesTs/._c.nii.gz": b"mac"}
    for name in "ab":
        files |= {f"imagesTr/{name}.nii.gz": image, f"labelsTr/{name}.nii.gz": label}
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, data in (files | (changes or {})).items():
            member = tarfile.TarInfo(f"{TASK}/{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


@pytest.fixture(autouse=True)
def serve(monkeypatch, tmp_path):
    """Clear SOURCES, and return a function that registers one source with a loopback URL."""
    monkeypatch.setattr(downloading, "SOURCES", {})
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    response = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            response["on_request"]()
            self.send_response(response["status"])
            self.send_header("Content-Length", str(len(response["body"]) + response["missing"]))
            self.end_headers()
            self.wfile.write(response["body"])

    def serve(name, body, status=200, missing=0, on_request=lambda: None, **changes):
        response.update(body=body, status=status, missing=missing, on_request=on_request)
        overrides = {"url": f"http://127.0.0.1:{server.server_port}/{REAL_SOURCES[name].url.rsplit('/', 1)[1]}"}
        overrides |= {"content": LA_CONTENT} if name == "la" else {"md5": hashlib.md5(body).hexdigest()}
        downloading.SOURCES[name] = replace(REAL_SOURCES[name], **overrides | changes)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield serve
        server.shutdown()
    assert list(temporary.iterdir()) == []


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


def test_la_keeps_only_the_data_directory_and_prints_terms_first(serve, tmp_path, capsys):
    outputs = []
    serve("la", create_la_archive(), on_request=lambda: outputs.append(capsys.readouterr().out))
    directory = download("LA", tmp_path / "new" / "LA")
    assert list_files(directory) == [*(SCAN.format(name).split("data/")[1] for name in "AB"), "test.list", "train.list"]
    assert len(list(directory.iterdir())) == 3
    assert "do not redistribute" in outputs[0]


def test_hippocampus_fills_an_empty_directory_without_macos_metadata(serve, tmp_path):
    serve("hippocampus", create_hippocampus_archive())
    (directory := tmp_path / "empty").mkdir()
    assert download("hippocampus", str(directory)) == directory
    scans = ["imagesTr/a", "imagesTr/b", "imagesTs/c", "labelsTr/a", "labelsTr/b"]
    assert list_files(directory) == ["dataset.json", *(f"{name}.nii.gz" for name in scans)]


@pytest.mark.parametrize("voxels", [IMAGE + 1, IMAGE.astype(np.int16).T])
def test_an_archive_with_the_publishers_checksum_is_accepted_whatever_its_voxels(serve, tmp_path, voxels):
    scan = compress(nibabel.Nifti1Image(voxels, np.eye(4)).to_bytes())
    serve("hippocampus", create_hippocampus_archive({"imagesTr/b.nii.gz": scan}))
    assert (download("hippocampus", tmp_path / "data") / "imagesTr/b.nii.gz").read_bytes() == scan


@pytest.mark.parametrize(
    ("name", "body", "changes", "cause"),
    [
        ("la", b"", {"status": 404}, "404"),
        ("la", create_la_archive(), {"missing": 9}, "incomplete"),
        ("la", b"<html>Sign in to the network</html>", {}, "not a zip"),
        ("la", create_la_archive(), {"data_pattern": "*/moved"}, "no directory"),
        ("la", create_la_archive(), {"content": replace(LA_CONTENT, case_count=3)}, "expected 3 labelled cases, got 2"),
        ("la", create_la_archive({SCAN.format("A"): None}), {}, "not its 1 scans"),
        ("la", create_la_archive({"UA-MT-0/data/test.list": None}), {}, "test.list"),
        ("la", create_la_archive({SCAN.format("A"): b"a pointer to a large file"}), {}, "signature"),
        ("la", create_la_archive({SCAN.format("A"): encode_hdf5(image=IMAGE + (IMAGE == 7))}), {}, "voxel values"),
        ("la", create_la_archive({SCAN.format("B"): encode_hdf5(label=1 - LABEL)}), {}, "voxel values"),
        ("la", create_la_archive({SCAN.format("B"): encode_hdf5(label=LABEL[:1])}), {}, "but its label"),
        ("hippocampus", create_hippocampus_archive(), {"md5": "0" * 32}, "md5"),
        (
            "hippocampus",
            create_hippocampus_archive({"labelsTr/a.nii.gz": compress(b"text")}),
            {"md5": hashlib.md5(create_hippocampus_archive()).hexdigest()},
            "md5",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_failed_download_reports_its_cause_and_leaves_no_files(serve, tmp_path, name, body, changes, cause):
    serve(name, body, **changes)
    with pytest.raises(InputError, match=cause):
        download(name, tmp_path / "new" / "data")
    assert not (tmp_path / "new").exists()


def test_interrupted_move_leaves_the_directory_empty(serve, tmp_path, monkeypatch):
    def interrupt_move(source, target):
        Path(target, "half").touch()
        raise KeyboardInterrupt

    serve("la", create_la_archive())
    monkeypatch.setattr(downloading, "shutil", type("Shutil", (), {"move": interrupt_move}))
    (directory := tmp_path / "empty").mkdir()
    with pytest.raises(KeyboardInterrupt):
        download("la", directory)
    assert list(directory.iterdir()) == []


def test_nonempty_directory_is_left_unchanged(serve, tmp_path):
    directory, requests = tmp_path / "data", []
    serve(
        "la",
        create_la_archive(),
        on_request=lambda: requests.append((directory / "train.list").write_text("user data")),
    )
    for _ in range(2):
        with pytest.raises(InputError, match="not an empty directory"):
            download("la", directory)
    assert (list_files(directory), (directory / "train.list").read_text(), len(requests)) == (
        ["train.list"],
        "user data",
        1,
    )


@pytest.mark.parametrize(
    ("name", "advice"), [("acdc", "creatis"), ("pancreas", "Cancer Imaging"), ("x", "name: expected")]
)
def test_other_names_raise_input_error_with_instructions(tmp_path, name, advice):
    with pytest.raises(InputError, match=advice):
        download(name, tmp_path / "data")
    assert not (tmp_path / "data").exists()


def test_hippocampus_url_and_md5_match_monai():
    assert REAL_SOURCES["hippocampus"].url == DecathlonDataset.resource[TASK]
    assert REAL_SOURCES["hippocampus"].md5 == DecathlonDataset.md5[TASK]


@pytest.mark.slow
@pytest.mark.skipif(
    "SEMISEG_DATA" not in os.environ, reason="SEMISEG_DATA does not name a directory with the real scans"
)
def test_the_real_la_voxels_have_the_stored_digest(serve, tmp_path):
    root = Path(os.environ["SEMISEG_DATA"], "LA")
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for file in list_files(root):
            archive.write(root / file, f"UA-MT-0/data/{file}")
    serve("la", content.getvalue(), content=REAL_SOURCES["la"].content)
    assert list_files(download("la", tmp_path / "data")) == [
        file for file in list_files(root) if "/._" not in f"/{file}"
    ]
