"""Check the manual's links and API list, and run its examples with a reduced `max_minutes`."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch

import admt_acdc
import mcf_la
import semiseg
from tests.support import ROOT, copy_bundle, read_json, run_command, write_scans

README = ROOT / "README.md"
PAGES = sorted(ROOT.glob("docs/**/*.md"))


def find_links(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    return [(page.parent / file if file else page, anchor) for file, anchor in links]


def read_code_blocks(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return [
        re.sub(r"(max_minutes[ =])\d+", r"\g<1>0.01", block)
        for block in re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)
    ]


def run_shell(script):
    environment = f'export PATH="{Path(sys.executable).parent}{os.pathsep}$PATH"'
    result = run_command(["bash", "-ec", f"{environment}\n{script}"])
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.fixture
def _scans(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scans(tmp_path / "scans", labeled=8, total=10)
    write_scans(tmp_path / "new_scans", labeled=0, total=1)


@pytest.mark.usefixtures("_scans")
def test_tutorial_python_example(capsys):
    names = {}
    exec(*read_code_blocks("tutorial.md", "python"), names)
    assert "use_unlabeled" in capsys.readouterr().out.rpartition("Test:")[0].replace("\\_", "_")
    assert read_json(names["scores"] / "summary.json")["classes"] == read_json(names["run"] / "summary.json")["classes"]
    assert (names["masks"] / "case0.nii.gz").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("_scans")
def test_tutorial_and_fine_tuning_commands(tmp_path):
    run_shell("".join(read_code_blocks("tutorial.md", "sh")))
    for pattern in (
        "checks/*/check.html",
        "my_bundle/runs/*/report.html",
        "out/predictions/review.html",
        "out/run/report.html",
        "masks/volumes.csv",
        "masks/uncertainty/case0.nii.gz",
    ):
        assert list(tmp_path.glob(pattern)), pattern
    write_scans(tmp_path / "photos", size=(32, 32))
    run_shell("".join(read_code_blocks("how-to/fine-tuning.md", "sh")))
    assert torch.load(tmp_path / "fine_tuned/model.pt", weights_only=True)["provenance"]["started_from"]
    (tmp_path / "scans/images/case0.nii.gz").write_text("corrupt")
    assert run_shell("semiseg check scans || echo status $?").endswith("status 1\n")


@pytest.mark.slow
@pytest.mark.usefixtures("_scans")
def test_cross_validation_commands():
    assert "95%" in run_shell(*read_code_blocks("how-to/compare.md", "sh"))


@pytest.mark.slow
@pytest.mark.usefixtures("_scans")
def test_ensemble_commands_and_predictor_examples(tmp_path):
    (commands,) = read_code_blocks("how-to/ensembles.md", "sh")
    assert "fold_0/model.pt, " in run_shell(commands.replace("0 1 2 3 4", "0 1"))
    (tmp_path / "my_bundle/models").mkdir(exist_ok=True)
    (tmp_path / "runs/fold_0/model.pt").copy_into(tmp_path / "my_bundle/models")
    (tmp_path / "new_scans/images/case0.nii.gz").copy(tmp_path / "scan.nii.gz")
    exec("".join(read_code_blocks("how-to/predictor.md", "python")), names := {})
    assert names["foreground"].shape == names["mask"].shape == names["image"].shape


@pytest.mark.slow
def test_custom_network_and_transform_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_bundle(tmp_path / "bundles" / "admt_la", "admt_la")
    write_scans(tmp_path / "LA", labeled=10, total=11, values=(0, 1))
    for name, text in zip(("network.yaml", "noise.yaml"), read_code_blocks("how-to/extending.md", "yaml"), strict=True):
        (tmp_path / name).write_text(text)
    (tmp_path / "noise.yaml").write_text(
        text + "patch_size: [16, 16, 16]\nmax_iterations: 2\nrecipes#paper#window_stride: null\n"
    )
    (commands,) = (block for block in read_code_blocks("how-to/extending.md", "sh") if "network.yaml" in block)
    trained, evaluated = re.findall("Test: .*", run_shell(commands))
    assert trained == evaluated


def test_links_and_anchors_resolve():
    for page in [README, *PAGES]:
        for target, anchor in find_links(page):
            assert target.is_file(), (page.name, target)
            text = target.read_text(encoding="utf-8") if anchor else ""
            headings = [
                re.sub(r"[^\w -]", "", line).strip().lower().replace(" ", "-")
                for line in re.findall("(?m)^#+ .*", text)
            ]
            assert not anchor or anchor in headings, (page.name, target, anchor)


def test_readme_links_to_every_page():
    assert set(PAGES) - {target for target, _ in find_links(README)} == set()


def test_api_page_lists_every_export():
    page = (ROOT / "docs/reference/python-api.md").read_text(encoding="utf-8")
    names = [
        *semiseg.__all__,
        *(f"{package.__name__}.{name}" for package in (mcf_la, admt_acdc) for name in package.__all__),
    ]
    assert [name for name in names if not re.search(f"`{name}[`(]", page)] == []
