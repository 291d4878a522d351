"""Tests of `semiseg pack`."""

import hashlib
import json
import re
import shutil
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from monai.bundle import download_large_files

import semiseg
from semiseg import InputError
from semiseg.commands.pack import packing
from semiseg.commands.pack.privacy import PATH, CaseNames
from tests.environments import BareEnvironment
from tests.support import ROOT, load_stored, read_json, read_nifti, run_command, unpack_archive, write_scans

FAST_SETTINGS = {"max_iterations": 2, "width": 2, "device": "cpu", "precision": "float32"}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A trained bundle with names and paths wherever an author leaves them. Its weights do not have its patch_size."""
    root = tmp_path_factory.mktemp("st_marys")
    scans = write_scans(root / "scans", labeled=6, total=7, name="Okafor_{}")
    (root / "patients.csv").write_text("case,patient\nOkafor_0,a\nOkafor_1,a\n")
    held_out = {"test_cases": "Okafor_4,Okafor_5", "validation_cases": "Okafor_3", "patients": root / "patients.csv"}
    bundle = semiseg.new(root / "heart", scans, classes="wall,$co|re", **held_out)
    run_directory = semiseg.train(bundle, dataset_dir=scans, patch_size=[8, 8, 8], levels=2, **FAST_SETTINGS)
    edit_file(bundle, "configs/train.yaml", "dataset_dir: null", f"# Okafor_2 is blurred.\ndataset_dir: {scans}")
    edit_file(bundle, "configs/evaluate.yaml", "cache_dir: null", f"cache_dir: {root}\ntest_cases: Okafor_4,Okafor_5")
    edit_file(bundle, "configs/inference.yaml", "data: []", f"data: [{{image: {scans}/images/Okafor_6.nii.gz}}]")
    for unrelated in ("docs/Okafor_1.nii.gz", "configs/datalist.json", "models/model-0123.pt", "notes.py"):
        (bundle / unrelated).write_text(f"Okafor_1 = '{scans}'")
    return SimpleNamespace(root=root, scans=scans, bundle=bundle, run=run_directory)


@pytest.fixture(scope="module")
def archive(original, tmp_path_factory):
    return semiseg.pack(original.bundle, tmp_path_factory.mktemp("out"))


@pytest.fixture(scope="module")
def packed(archive):
    return unpack_archive(archive)


@pytest.fixture
def bundle(original, tmp_path):
    return shutil.copytree(original.bundle, tmp_path / "heart")


@pytest.fixture(autouse=True)
def _restore_sys_path(monkeypatch):
    """MONAI puts each bundle that it runs on the path, and a pack has our packages in it."""
    monkeypatch.setattr(sys, "path", sys.path[:])


def edit_file(bundle, name, old, new):
    text = (bundle / name).read_text(encoding="utf-8")
    assert old in text
    (bundle / name).write_text(text.replace(old, new, 1), encoding="utf-8")


def read_archive(archive):
    with zipfile.ZipFile(archive) as file:
        return {name.partition("/")[2]: file.read(name) for name in file.namelist()}


def read_card(archive):
    return read_archive(archive)["docs/README.md"].decode()


def test_pack_contains_no_case_names_paths_or_unrelated_files(original, archive):
    files = read_archive(archive)
    assert archive.name == "heart_v0.1.0.zip"
    for private in ("Okafor", "st_marys", semiseg.__path__[0], sys.prefix):
        assert [name for name, content in files.items() if private.encode() in name.encode() + content] == []
    code = ("semiseg/", "common/", "mcf_la/", "admt_acdc/")
    configs = {f"configs/{path.name}" for path in (original.bundle / "configs").iterdir()} - {"configs/datalist.json"}
    others = {"LICENSE", "docs/README.md", "models/model.pt", "requirements.txt"}
    assert {name for name in files if not name.startswith(code)} == configs | others
    assert not [name for name in files if name.startswith(code) and name.endswith((".pyc", ".pt"))]


def test_training_cases_are_rejected_without_their_names(original, packed, tmp_path):
    scores = semiseg.evaluate(packed, dataset_dir=original.scans, output_dir=tmp_path / "scores", precision="float32")
    summary = read_json(scores / "summary.json")
    assert (summary["num_cases"], summary["classes"]) == (2, read_json(original.run / "summary.json")["classes"])
    with pytest.raises(InputError, match="Okafor_1 is of a patient whose label"):
        semiseg.evaluate(packed, dataset_dir=original.scans, test_cases="Okafor_1")
    with pytest.raises(InputError, match="Okafor_2 is of a patient whose label"):
        semiseg.train(packed, dataset_dir=original.scans, test_cases="Okafor_2", weights=packed / "models/model.pt")


def test_card_and_metadata_describe_the_run(original, archive, packed):
    metadata, mean = read_json(packed / "configs/metadata.json"), read_json(original.run / "summary.json")["mean"]
    image, pred = metadata["network_data_format"]["inputs"]["image"], metadata["network_data_format"]["outputs"]["pred"]
    assert image["spatial_shape"] == pred["spatial_shape"] == [8, 8, 8]
    assert pred["channel_def"] == {"0": "background", "1": "wall", "2": " $co|re"}
    assert metadata["eval_metrics"]["mean_hd95_mm"] == pytest.approx(mean["hd95"], abs=1e-4)
    assert metadata["version"] in metadata["changelog"]
    assert "semiseg" not in metadata["required_packages_version"]
    assert torch.__version__.startswith(metadata["pytorch_version"])
    text = read_card(archive)
    for expected in (
        "8×8×8",
        "3 labelled, 1 unlabelled, 1 for validation and 2",
        "`iterations: 2`",
        r"| &#36;co\|re | 2 |",
    ):
        assert expected in text
    assert f"| Mean | 2 | {mean['dice']:.4f} |" in text
    assert not any(words in text for words in ("No weights", "before you share", "your structures", "phantoms"))


def test_keep_case_names_keeps_names_but_not_paths(original, tmp_path):
    files = read_archive(semiseg.pack(original.bundle, tmp_path, keep_case_names=True))
    assert yaml.safe_load(files["configs/train.yaml"])["recipes"]["fast"]["patients"] == [["Okafor_0", "Okafor_1"]]
    assert not any(b"st_marys" in content for content in files.values())


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("docs/README.md", "## Limits", "It fails on OKAFOR\\_6.", "README.md has the case name OKAFOR_6"),
        ("configs/metadata.json", "Your own data", r"D:\\scans", r"metadata.json has the path D:\\scans"),
        ("configs/train.yaml", "semiseg.ProgressBar", "TensorBoardStatsHandler, log_dir: /home/me", "path /home/me"),
        ("configs/train.yaml", "semiseg.ProgressBar", "elsewhere.Bar", "needs the module elsewhere"),
        ("configs/train.yaml", "seed: null", "width: 4", "train.yaml would not run.*\n.*width: expected 2, got 4"),
        ("configs/train.yaml", "seed: null", "seed: [", "train.yaml cannot be read"),
        ("configs/metadata.json", '"version": "0.1.0"', '"version": "../1"', "expected a version"),
        ("configs/metadata.json", '"authors"', '"author"', "zoo needs authors"),
        ("configs/metadata.json", '"pred":', '"mask":', "network_data_format should describe"),
    ],
)
def test_leak_or_invalid_bundle_raises_input_error(bundle, tmp_path, name, old, new, message):
    edit_file(bundle, name, old, new)
    with pytest.raises(InputError, match=message):
        semiseg.pack(bundle, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_case_name_in_a_class_name_is_detected_in_the_weights(bundle, tmp_path):
    weights = load_stored(bundle / "models/model.pt")
    weights["plan"]["class_names"][0] = "Okafor_2 wall"
    torch.save(weights, bundle / "models/model.pt")
    with pytest.raises(InputError, match=r"model\.pt has the case name Okafor_2"):
        semiseg.pack(bundle, tmp_path)


def test_path_and_case_name_patterns():
    paths = [
        "/mnt/a",
        "see `/Users/me/x`",
        "~/scans",
        r"C:\Users",
        "c:/x",
        r"\\nas\x",
        "../x",
        "file:///x",
        "%a.yaml#b",
    ]
    others = ["https://a.org/b/c", "models/model.pt", "a/b/c", "$@bundle_root + '/models/x'", "n/a", "~20/s", "</b>/"]
    assert [text for text in [*paths, "https://me:secret@host", *others] if not PATH.search(text)] == others
    names = CaseNames(["site/Müller", "12345678", "1000", "c1", "label"])
    assert names.redact_text("müller_t1, 12345678, 0.123456789, 1000, c1, label") == (
        "One case_t1, One case, 0.123456789, 1000, c1, label"
    )


def test_checkpoint_is_packed_without_training_state_or_scores(original, tmp_path):
    checkpoint = load_stored(original.run / "checkpoint.pt")
    name, tensor = next(iter(checkpoint["model"].items()))
    longer = torch.cat([tensor.flatten() + 1, torch.frombuffer(bytearray(b"Okafor__"), dtype=tensor.dtype)])
    checkpoint["model"][name] = longer[:-2].view(tensor.shape)
    torch.save(checkpoint, tmp_path / "checkpoint.pt")
    assert b"Okafor" in (tmp_path / "checkpoint.pt").read_bytes()

    archive = semiseg.pack(original.bundle, tmp_path, weights=tmp_path / "checkpoint.pt")
    assert b"Okafor" not in archive.read_bytes()
    packed = unpack_archive(archive)
    assert load_stored(packed / "models/model.pt").keys() == {"format_version", "model", "plan", "provenance"}
    assert "eval_metrics" not in read_json(packed / "configs/metadata.json")
    assert "scores are unknown" in read_card(archive)


def test_notes_are_redacted_and_author_sections_are_kept(bundle, tmp_path):
    (path,) = bundle.glob("runs/*/summary.json")
    path.write_text(json.dumps(read_json(path) | {"notes": ["Okafor_4 is also in the training list."]}))
    edit_file(bundle, "docs/README.md", "## Limits", "## Thanks\n\nTo Zoë.\n\n## Limits")
    text = read_card(semiseg.pack(bundle, tmp_path))
    assert "One case is also in the training list." in text
    assert "## Thanks\n\nTo Zoë." in text


def test_repacking_is_reproducible_and_preserves_edited_files(archive, packed, tmp_path):
    repacked = semiseg.pack(packed, tmp_path)
    assert read_archive(repacked) == read_archive(archive)
    assert repacked.read_bytes() == archive.read_bytes()
    repacked.write_text("edited")
    with pytest.raises(InputError, match="left unchanged"):
        semiseg.pack(packed, tmp_path)
    assert repacked.read_text() == "edited"


def test_large_weights_are_listed_for_monai_to_download(original, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "LARGE_FILE_BYTES", 1000)
    packed = unpack_archive(semiseg.pack(original.bundle, tmp_path))
    uploaded = (packed / "models/model.pt").rename(tmp_path / "uploaded.pt")
    assert hashlib.sha256(uploaded.read_bytes()).hexdigest() in (packed / "large_files.yml").read_text()
    edit_file(packed, "large_files.yml", "url: ''", f"url: {uploaded.as_uri()}")
    download_large_files(str(packed))
    assert (packed / "models/model.pt").read_bytes() == uploaded.read_bytes()


def test_untrained_or_incomplete_bundle_raises_input_error(tmp_path):
    with pytest.raises(InputError, match="Train first"):
        semiseg.pack(semiseg.copy_bundle("mcf_acdc", tmp_path / "new"), tmp_path)
    with pytest.raises(InputError, match="not a complete bundle"):
        semiseg.pack(tmp_path, tmp_path)


@pytest.mark.slow
def test_pack_with_custom_code_predicts_and_trains_without_semiseg(original, bundle, tmp_path):
    (bundle / "scripts").mkdir()
    (bundle / "scripts" / "handlers.py").write_text(
        "import hypothesis\nfrom greeting import WORDS\nclass Hello:\n    def attach(self, _):\n        print(WORDS)\n"
    )
    (bundle / "greeting.py").write_text("WORDS = 'Hello from the pack'")
    edit_file(bundle, "configs/train.yaml", "semiseg.TensorBoardLog", "scripts.handlers.Hello")
    result = run_command([sys.executable, "-m", "semiseg", "pack", bundle, "--output_dir", tmp_path / "out"])
    assert result.returncode == 0, result.stdout
    assert "recipes#fast#test_cases" in result.stdout
    packed = unpack_archive(tmp_path / "out" / "heart_v0.1.0.zip")
    assert "hypothesis" in (packed / "requirements.txt").read_text().split()
    assert not (packed / "notes.py").exists()

    environment, scan = BareEnvironment(tmp_path / "bare"), original.scans / "images" / "Okafor_6.nii.gz"
    environment.run_bundle(
        packed, "inference", "--dataset_dir", scan, "--output_dir", tmp_path / "masks", "--uncertainty"
    )
    local_output = semiseg.predict(bundle, dataset_dir=scan, uncertainty=True)
    for name in (scan.name, f"uncertainty/{scan.name}"):
        np.testing.assert_array_equal(read_nifti(tmp_path / "masks" / name), read_nifti(local_output / name))

    others = write_scans(tmp_path / "others")
    short = ["--max_iterations", 2, "--width", 2, "--output_dir", tmp_path / "packed"]
    assert "Hello from the pack" in environment.run_bundle(packed, "train", "--dataset_dir", others, *short)
    overrides = {"patients": [], "test_cases": [], "validation_cases": [], "output_dir": tmp_path / "local"}
    local_output = semiseg.train(original.bundle, dataset_dir=others, max_iterations=2, width=2, **overrides)
    torch.testing.assert_close(
        load_stored(tmp_path / "packed/model.pt")["model"], load_stored(local_output / "model.pt")["model"]
    )


@pytest.mark.slow
def test_documented_commands_export_a_pack_without_semiseg(archive, tmp_path):
    packed, environment = unpack_archive(Path(shutil.copy(archive, tmp_path))), BareEnvironment(tmp_path / "bare")
    page = (ROOT / "docs" / "how-to" / "export.md").read_text(encoding="utf-8").replace("\\\n", "")
    commands = re.findall(r"(?m)^python (-m monai.bundle (?:verify_net_in_out|\w+_export) .*)", page)
    assert len(commands) == 3
    for command in commands:
        environment.run("python", *command.split(), cwd=packed)
    assert {path.name for path in (packed / "models").iterdir()} == {"model.pt", "model.ts", "model.onnx"}
    (snippet,) = re.findall("```python\n(.*?)```", page, re.DOTALL)
    assert "Ensemble" in environment.run("python", "-c", f"{snippet}print(type(network))", cwd=packed)
