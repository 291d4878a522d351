"""`semiseg serve` on loopback, with Slicer's requests."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import semiseg
from tests.label_servers import predict_with_inference_yaml, requests, start_semiseg_app, wait_until
from tests.studies import (
    CLASSES,
    MARKER,
    METAIMAGE_HEADER,
    NRRD_HEADER,
    THICK_SPACING,
    compute_minimum_dice,
    make_study,
    read_aligned_mask,
    write_reoriented_study,
    write_studies,
)
from tests.support import load_stored, read_json, read_nifti

pytestmark = pytest.mark.slow


def test_an_unplanned_bundle_is_trained_and_served_with_slicers_requests(tmp_path):
    studies, bundle = write_studies(tmp_path / "studies #1", 11), tmp_path / "my bundle"
    truth, weights = write_reoriented_study(studies / "reoriented.nii.gz", 50), bundle / "models" / "model.pt"
    (studies / "broken.nii.gz").write_text("not a scan")
    semiseg.new(bundle, classes=CLASSES)

    with start_semiseg_app(tmp_path, bundle, studies) as slicer:
        client, info = slicer.client, slicer.client.info()
        assert (info["labels"], info["datastore"]["total"]) == (CLASSES, 13)
        assert list(info["strategies"]) == ["uncertainty", "random"]
        first = client.next_sample("uncertainty", {})
        assert first["uncertainty"] is None
        assert Path(first["path"]) == studies / f"{first['id']}.nii.gz"
        assert "Nothing is trained yet" in slicer.get_error_message(slicer.segment_image, "s0")
        assert "usable label" in slicer.train(1, "ERROR")["error"]

        unknown = [{"name": "Segment_1", "idx": 1}, {"name": "Bright", "idx": 2}]
        assert "values ['Segment_1'], but class_names" in slicer.get_error_message(slicer.submit, 0, segments=unknown)
        slicer.submit(0, values=(0, 1, 1))  # A wrong label, which the next one replaces.
        for index in range(5):
            slicer.submit(index)
        (replaced,) = studies.glob(".semiseg/replaced/*/s0.nrrd")
        assert np.array_equal(read_aligned_mask(replaced, studies / "s0.nii.gz"), 2 * (make_study(0)[1] > 0))

        progress = slicer.train(15)
        assert "Cases: 4 labelled, 7 unlabelled, 1 validation, 0 test." in progress["log"]
        assert [line for line in progress["log"] if line.startswith("Left out") and "broken.nii.gz" in line]
        assert (progress["epoch"], progress["total_epochs"]) == (15, 15)
        assert load_stored(weights)["provenance"]["iteration"] == 150

        mask, metadata = slicer.segment_image("reoriented")
        assert metadata["label_names"] == {"Bright": 1, "dark spot": 2}
        assert compute_minimum_dice(read_aligned_mask(mask, studies / "reoriented.nii.gz"), truth) > 0.5
        assert np.array_equal(
            read_aligned_mask(mask, studies / "reoriented.nii.gz"),
            predict_with_inference_yaml(bundle, studies / "reoriented.nii.gz"),
        )

        cache = bundle / "runs" / "monai-label" / "scores.json"
        scores = wait_until(lambda: cache.exists() and len(scores := read_json(cache)) == 8 and scores)
        samples = [client.next_sample("uncertainty", {}) for _ in range(7)]
        offered = [sample["id"] for sample in samples if sample]
        assert sorted(offered) == sorted(scores.keys() - {"broken", first["id"]})
        assert [scores[name]["uncertainty"] for name in offered] == sorted(
            (scores[name]["uncertainty"] for name in offered), reverse=True
        )
        assert client.next_sample("random", {}) == {}

        installed_bytes = weights.read_bytes()
        slicer.start_training(100_000)
        wait_until(lambda: slicer.progress.get("total_epochs") == 100_000 and slicer.progress["epoch"] > 0)
        assert slicer.segment_image("reoriented")[1]["model"] == metadata["model"]
        assert client.train_stop()["status"] == "STOPPED"
        assert "max_epochs" in slicer.get_error_message(slicer.start_training, "$open('ran', 'w')")
        assert not (tmp_path / "ran").exists()
        assert weights.read_bytes() == installed_bytes

        # Weights that predict only background, so that the next round's cannot be worse.
        stored = load_stored(weights)
        torch.save(stored | {"model": {name: value * 0 for name, value in stored["model"].items()}}, weights)
        mask, zero_metadata = slicer.segment_image("reoriented")
        assert not read_aligned_mask(mask, studies / "reoriented.nii.gz").any()
        slicer.submit(5)
        log = slicer.train(2)["log"]
        assert "Cases: 5 labelled, 6 unlabelled, 1 validation, 0 test." in log
        assert [line for line in log if line.endswith(f"from {weights}.")]
        new_digest = slicer.segment_image("reoriented")[1]["model"]
        assert new_digest not in (metadata["model"], zero_metadata["model"])
        wait_until(lambda: read_json(cache)["reoriented"]["model"] == new_digest)

        torch.save(stored | {"model": {f"x{name}": value for name, value in stored["model"].items()}}, weights)
        assert "do not fit the network" in slicer.get_error_message(slicer.segment_image, "reoriented")
        weights.unlink()
        assert "Nothing is trained yet" in slicer.get_error_message(slicer.segment_image, "reoriented")

        slicer.start_training(100_000)
        (training,) = wait_until(psutil.Process(slicer.process.pid).children)
    wait_until(lambda: not training.is_running() or training.status() == psutil.STATUS_ZOMBIE)
    sockets = (tmp_path / "site" / "sitecustomize.py.log").read_text().splitlines()
    assert "socket.bind [('127.0.0.1', " in "".join(sockets)
    # Importing urllib3 binds ::1 to see whether there is IPv6.
    assert [line for line in sockets if "'127.0.0.1'" not in line and line != "socket.bind [('::1', 0)]"] == []


def test_a_2d_bundle_with_custom_label_values_and_the_requests_that_the_server_rejects(tmp_path):
    studies, bundle = write_studies(tmp_path / "studies", 4, 2, THICK_SPACING, values=(0, 3, 7)), tmp_path / "bundle"
    semiseg.train(semiseg.new(bundle, studies), dataset_dir=studies, max_iterations=150)
    assert len(load_stored(bundle / "models" / "model.pt")["plan"]["patch_size"]) == 2
    scan = tmp_path / "elsewhere" / "reoriented.nii.gz"
    scan.parent.mkdir()
    truth, expected = write_reoriented_study(scan, 50, THICK_SPACING), predict_with_inference_yaml(bundle, scan)

    with start_semiseg_app(tmp_path, bundle, studies) as slicer:
        client = slicer.client
        with tempfile.NamedTemporaryFile(suffix=".nii.gz") as foreign_file:
            for path in (scan, shutil.copy(scan, foreign_file.name)):
                assert "no study" in slicer.get_error_message(slicer.segment_image, str(path))
        client.upload_image(str(scan), "reoriented")
        mask, metadata = slicer.segment_image("reoriented")
        assert metadata["label_names"] == {"class 3": 1, "class 7": 2}
        assert np.array_equal(np.uint8([0, 3, 7])[read_aligned_mask(mask, scan)], expected)
        assert compute_minimum_dice(read_aligned_mask(mask, scan), truth) > 0.5
        session = requests.put(f"{slicer.url}/session/", files={"files": (scan.name, scan.read_bytes())}).json()
        for source in ({"file": str(scan)}, {"session_id": session["session_id"]}):
            assert np.array_equal(
                read_nifti(client.infer(slicer.model, "x", {}, **source)[0]), read_aligned_mask(mask, scan)
            )

        slicer.submit(1, THICK_SPACING, [{"name": "class 7", "idx": 1}, {"name": "class 3", "idx": 2}])
        assert "Cases: 2 labelled, 3 unlabelled, 0 validation, 0 test." in slicer.train(2)["log"]
        assert requests.delete(f"{slicer.url}/datastore/label?id=s0&tag=final").ok
        assert sorted(path.name for path in studies.glob(".semiseg/replaced/*/*.gz")) == ["s0.nii.gz", "s1.nii.gz"]
        assert [path.name for path in studies.glob("labels/final/*")] == ["s1.nrrd"]
        shutil.copy(scan, studies / "late.nii.gz")
        assert client.info()["datastore"] | {"label_tags": None} == {"total": 6, "completed": 1, "label_tags": None}

        before = (studies / "s2.nii.gz").read_bytes()
        assert "already" in slicer.get_error_message(client.upload_image, str(scan), "s2")
        assert "plain name" in slicer.get_error_message(client.upload_image, str(scan), "../s9")
        assert "should be a word" in slicer.get_error_message(client.save_label, "s2", str(scan), "../..")
        assert "does not overlay" in slicer.get_error_message(client.save_label, "s2", mask)
        assert requests.delete(f"{slicer.url}/datastore/image?id=s2").status_code == 400
        assert (studies / "s2.nii.gz").read_bytes() == before

        for headers in ({"Origin": "https://page.example"}, {"Host": "page.example"}):
            response = requests.post(f"{slicer.url}/train/{slicer.model}", headers=headers)
            assert response.status_code == 403
            assert "access-control-allow-origin" not in response.headers
        assert requests.get(f"{slicer.url}/logs/").headers["content-security-policy"] == "default-src 'none'"
        assert requests.get(slicer.url).json()["labels"] == ["class 3", "class 7"]
        listening = psutil.Process(slicer.process.pid).net_connections()
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}


def test_no_request_value_becomes_a_path_and_no_upload_names_a_data_file(tmp_path):
    studies, bundle = write_studies(tmp_path / "studies", 3, 1), tmp_path / "bundle"
    semiseg.train(semiseg.new(bundle, studies, classes=CLASSES), dataset_dir=studies, max_iterations=2)
    (outside := tmp_path / "outside").mkdir()
    (marker := outside / "marker.raw").write_bytes(MARKER)
    (outside / "meta.info").write_text(json.dumps({"name": str(outside), "image": str(studies / "s1.nii.gz")}))
    metadata = (outside / "meta.info").read_text()

    with start_semiseg_app(tmp_path, bundle, studies) as slicer:
        client, scan = slicer.client, studies / "s1.nii.gz"
        expected = read_nifti(client.infer(slicer.model, "s1", {})[0])
        ignored = {"image": str(marker), "scan": str(marker), "model": "other", "device": "$1 / 0"}
        assert np.array_equal(read_nifti(client.infer(slicer.model, "s1", ignored)[0]), expected)
        invalid_suffix = {"result_extension": "/../x.nii"}
        assert "result_extension" in slicer.get_error_message(client.infer, slicer.model, "s1", invalid_suffix)

        created = client.create_session(str(scan))
        session_id, session_path = created["session_id"], created["session_info"]["image"]
        assert client.get_session(session_id)["name"] == session_id
        assert "no study" in slicer.get_error_message(client.infer, slicer.model, session_path, {})
        for invalid_id in (str(outside), os.path.relpath(outside, Path(session_path).parents[1]), ".."):
            assert "no session" in slicer.get_error_message(client.infer, slicer.model, "s1", {}, session_id=invalid_id)
        assert "no session" in slicer.get_error_message(client.remove_session, "..")
        assert (outside / "meta.info").read_text() == metadata
        client.remove_session(session_id)
        assert not Path(session_path).exists()
        files = [("files", (name, scan.read_bytes())) for name in ("a.nii.gz", "b.nii.gz")]
        assert "expected one scan" in requests.put(f"{slicer.url}/session/", files=files).text
        archive = shutil.make_archive(tmp_path / "archive", "zip", outside)
        assert "suffixes" in slicer.get_error_message(client.create_session, archive)

        for suffix, header in (
            (".nrrd", NRRD_HEADER + "data file: {}\n\n"),
            (".mha", METAIMAGE_HEADER + "ElementDataFile = {}\n"),
        ):
            (upload := tmp_path / f"detached{suffix}").write_text(header.format(marker))
            for action, *arguments in (
                (client.upload_image, str(upload), "detached"),
                (client.save_label, "s1", str(upload)),
                (client.save_label, "s1", str(upload), "original"),
                (client.create_session, str(upload)),
                (client.infer, slicer.model, "s1", {}, None, str(upload)),
            ):
                assert "names another file" in slicer.get_error_message(action, *arguments)
        assert not list(studies.rglob("detached*")) + list(studies.glob("labels/*/s1*"))

        client.upload_image(str(scan), "$(x) #1", {"id": "../other", "checksum": "x"})
        stored_info = client.datastore()["objects"]["$(x) #1"]["image"]["info"]
        assert stored_info.keys() == {"client_id", "name", "ts"}
        assert "plain name" in slicer.get_error_message(client.upload_image, str(scan), "a\nb")
        response = requests.put(
            f"{slicer.url}/datastore/image", files={"file": ("../s 9.v2.NII.GZ", scan.read_bytes())}
        )
        assert response.json() == {"image": "s 9.v2"}
        assert requests.get(f"{slicer.url}/datastore/image?image=s 9.v2").content == scan.read_bytes()
        client.infer(slicer.model, "s1", {"save_label": True})
        assert np.array_equal(read_nifti(client.download_label("s1", "original")), expected)

        for method, path in (
            ("POST", "batch/infer/segmentation"),
            ("POST", "infer/wsi/segmentation"),
            ("POST", "scoring/dice"),
            ("PUT", "model/segmentation"),
            ("PUT", "datastore/image/info"),
            ("GET", "logs/gpu"),
            ("POST", "reload"),
        ):
            assert requests.request(method, f"{slicer.url}/{path}").status_code in (404, 405)
        assert not client.auth_enabled()

        assert "expected segmentation" in slicer.get_error_message(client.train_start, "other", {})
        options = {"max_epochs": 100_000, "bundle_path": str(outside), "gpus": "marker", "model": "other"}
        for model, params in ((slicer.model, options), (None, {slicer.model: options})):
            client.train_start(model, params)
            wait_until(lambda: client.train_status()["status"] == "RUNNING")
            (training,) = psutil.Process(slicer.process.pid).children()
            assert json.loads(training.cmdline()[-1]) == {"model": slicer.model, "max_epochs": 100_000, "gpus": "all"}
            assert str(outside) not in training.environ()["PYTHONPATH"]
            assert training.environ().get("CUDA_VISIBLE_DEVICES") != "marker"
            wait_until(client.train_stop)
            wait_until(lambda training=training: not training.is_running())
