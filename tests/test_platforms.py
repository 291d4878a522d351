"""Portability and process-wide state, as far as they can be tested on Linux."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import yaml

import semiseg
from tests.support import ROOT, build_component, read_json, run_command, write_scans


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_no_unavailable_standard_library_attribute_is_used(platform, tmp_path):
    options = ["--platform", platform, "--no-site-packages", "--cache-dir", str(tmp_path)]
    result = run_command([sys.executable, "-m", "mypy", *options, "semiseg", "common", "mcf_la", "admt_acdc"], cwd=ROOT)
    assert "source files" in result.stdout
    assert [line for line in result.stdout.splitlines() if "Module has no attribute" in line] == []


def test_configs_read_the_same_in_any_encoding(tmp_path):
    bundle = semiseg.new(tmp_path / "bundle", write_scans(tmp_path / "scans"), classes="Gefäß,肝")
    assert all(path.read_bytes().isascii() for path in (bundle / "configs").iterdir())
    recipe = yaml.safe_load((bundle / "configs" / "train.yaml").read_bytes())["recipes"]["fast"]
    assert recipe["class_names"] == ["Gefäß", "肝"]
    assert (
        read_json(bundle / "configs/metadata.json")["network_data_format"]["outputs"]["pred"]["channel_def"]["2"]
        == "肝"
    )


@pytest.mark.slow
def test_a_table_can_be_redirected_under_a_windows_code_page(train, tmp_path):
    runs = [train(output_dir=tmp_path / str(rate), learning_rate=rate) for rate in (0.01, 0.02)]
    variables = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert "−" in subprocess.check_output([sys.executable, "-m", "semiseg", "compare", *runs], env=variables).decode()


def test_mps_is_accepted_where_pytorch_has_it(bundle, monkeypatch):
    if not torch.backends.mps.is_available():
        with pytest.raises(semiseg.InputError, match="not a device of this machine"):
            semiseg.train(bundle, device="mps")
    monkeypatch.setattr(torch, "empty", lambda *_, device: SimpleNamespace(device=torch.device(device)))
    settings = build_component("settings", device="mps")
    assert (settings.device.type, settings.precision, settings.float64_device.type) == ("mps", "float32", "cpu")
    assert semiseg.WindowInferer(settings).sw_batch_size >= 1


IMPORT_SCRIPT = """
import os
import monai, torch  # What third-party imports change is not under test.

torch.set_num_threads(os.cpu_count() + 1)  # More than configure_process() allows.
expected = torch.get_num_threads(), dict(os.environ)
from semiseg import *
import admt_acdc, mcf_la
assert (torch.get_num_threads(), dict(os.environ)) == expected
"""


def test_importing_changes_neither_the_thread_count_nor_the_environment(monkeypatch):
    for name in ("OMP_NUM_THREADS", "THP_MEM_ALLOC_ENABLE"):
        monkeypatch.delenv(name, raising=False)
    result = run_command([sys.executable, "-c", IMPORT_SCRIPT], cwd=ROOT)
    assert result.returncode == 0, result.stdout
