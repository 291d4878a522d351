"""Several ranks under torchrun, on the loopback interface: with Gloo, or with NCCL where each has a GPU."""

import json
import os
import signal
import socket
import sys

import pytest
import torch

import semiseg
from semiseg import InputError
from tests.support import (
    ROOT,
    TINY_SETTINGS,
    copy_bundle,
    have_same_weights,
    load_stored,
    read_json,
    read_nifti,
    run_command,
    write_scans,
)

# The environment of a task in a two-node Slurm job, which conflicts with torchrun's ranks.
SLURM_VARIABLES = {
    "JOB_ID": "7",
    "PROCID": "0",
    "LOCALID": "0",
    "NTASKS": "2",
    "JOB_NODELIST": "localhost",
    "JOB_NUM_NODES": "2",
}


@pytest.fixture
def torchrun(monkeypatch, tmp_path):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for library in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", socket.if_indextoname(1))

    def launch(rank_count, bundle, config, recorder=None, **settings):
        if recorder is not None:
            settings["train#handlers"] = [
                {"_target_": "semiseg.TensorBoardLog"},
                {"_target_": "tests.rank_recorder.RankRecorder", "output_directory": str(tmp_path), **recorder},
            ]
        (tmp_path / "settings.json").write_text(json.dumps(settings, default=str))
        overlay = "multi_gpu_train" if config == "train" else "multi_gpu_evaluate"
        configs = [*(bundle / "configs" / f"{name}.yaml" for name in (config, overlay)), tmp_path / "settings.json"]
        launcher = [
            "torch.distributed.run",
            "--standalone",
            "--local_addr",
            "127.0.0.1",
            f"--nproc_per_node={rank_count}",
        ]
        job = ["monai.bundle", "run", "--config_file", str(list(map(str, configs)))]
        with monkeypatch.context() as patch:
            if torch.cuda.device_count() < rank_count:
                patch.setenv("CUDA_VISIBLE_DEVICES", "")
            result = run_command([sys.executable, "-m", *launcher, "-m", *job], cwd=ROOT, timeout=1800)
        print(result.stdout)
        return result

    return launch


def assert_success(result):
    assert result.returncode == 0
    return result.stdout


def assert_ranks_agree(directory, rank_count):
    first, *others = ranks = [load_stored(directory / f"{rank}.pt") for rank in range(rank_count)]
    for other in others:
        assert torch.equal(first["state"], other["state"])
        assert first["teacher_choices"] == other["teacher_choices"]
        assert all(left != right for left, right in zip(first["batch_sums"], other["batch_sums"], strict=True))
    mean = torch.stack([rank["local_gradient"] for rank in ranks]).mean(dim=0)
    assert (first["gradient"] - mean).norm() < 0.05 * (first["local_gradient"] - mean).norm()
    return first["teacher_choices"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mcf_la", pytest.param("admt_acdc", marks=pytest.mark.gpu)])
def test_two_ranks_stay_synchronized_on_the_demo_and_resume_after_one_is_killed(torchrun, tmp_path, name):
    bundle, directory = copy_bundle(tmp_path / "bundle", name), tmp_path / "run"
    settings = {"output_dir": directory, "cache_dir": tmp_path / "cache"}
    killed = torchrun(2, bundle, "train", {"signal_iteration": 20}, **settings, checkpoint_seconds=0)
    assert killed.returncode != 0
    assert not (directory / "model.pt").exists()
    assert load_stored(directory / "checkpoint.pt")["provenance"]["iteration"] == 19
    output = assert_success(torchrun(2, bundle, "train", {}, **settings))
    assert (output.count("Resuming from iteration 19\n"), output.count("Test: ")) == (1, 1)
    assert len(set(assert_ranks_agree(tmp_path, 2))) == 2
    assert len(list(directory.glob("events.*"))) == 2  # One for each launch.

    summary, (phantoms,) = read_json(directory / "summary.json"), (tmp_path / "cache" / "phantoms").glob("*/")
    assert summary["mean"]["dice"] >= 0.85
    device = read_json(directory / "settings.json")["device"]
    single_process = semiseg.evaluate(bundle, weights=directory / "model.pt", dataset_dir=phantoms, device=device)
    assert read_json(single_process / "summary.json")["mean"] == pytest.approx(summary["mean"], rel=1e-3)


@pytest.mark.slow
def test_the_surviving_rank_reports_a_killed_rank(torchrun, bundle, data, monkeypatch):
    """On Gloo on every machine, because torchrun can end a rank that waits in NCCL before it gets an error."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = torchrun(2, bundle, "train", {"signal_iteration": 3}, **TINY_SETTINGS, dataset_dir=data)
    assert result.returncode != 0
    assert "Error: another rank has stopped" in result.stdout


@pytest.mark.slow
def test_a_kill_after_a_validation_loses_no_step(torchrun, bundle, data, tmp_path):
    """Several ranks cannot stop during a validation, so torchrun's shutdown timeout may expire first."""
    settings = TINY_SETTINGS | {"max_iterations": 200, "validation_interval": 100, "num_validation": 1}
    settings |= {"dataset_dir": data, "output_dir": tmp_path / "run", "checkpoint_seconds": 9999}
    assert torchrun(2, bundle, "train", {"signal_iteration": 101}, **settings).returncode != 0
    checkpoint = load_stored(tmp_path / "run" / "checkpoint.pt")
    assert (checkpoint["provenance"]["iteration"], checkpoint["training"]["validation"]["last_iteration"]) == (100, 0)


@pytest.mark.slow
def test_three_ranks_in_a_slurm_job_stop_together_and_resume_exactly(torchrun, tmp_path, monkeypatch):
    for name, value in SLURM_VARIABLES.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    scans = write_scans(tmp_path / "scans", labeled=4, total=30)
    bundle = semiseg.new(tmp_path / "bundle", scans, test_cases="case0", validation_cases="case1")
    settings = {"dataset_dir": scans, "max_iterations": 12, "width": 4, "foreground_share": 0.5, "warmup_iterations": 0}
    uninterrupted, stopped = tmp_path / "uninterrupted", tmp_path / "stopped"
    assert_success(torchrun(3, bundle, "train", **settings, output_dir=uninterrupted))

    result = torchrun(
        3,
        bundle,
        "train",
        {"signal_iteration": 7, "signal_number": int(signal.SIGTERM)},
        **settings,
        output_dir=stopped,
    )
    assert "Stopped at iteration 7" in result.stdout
    checkpoint = load_stored(stopped / "checkpoint.pt")
    estimated_cases = {
        frozenset(rank["scout"]["findings"]) for rank in [checkpoint["training"], *checkpoint["other_ranks"]]
    }
    assert len(estimated_cases) == 3
    assert_success(torchrun(3, bundle, "train", {}, **settings, output_dir=stopped))
    assert_ranks_agree(tmp_path, 3)
    assert have_same_weights(uninterrupted, stopped)
    with pytest.raises(InputError, match="number of ranks"):
        semiseg.train(bundle, **settings, output_dir=stopped)


@pytest.mark.slow
def test_ranks_agree_on_the_iterations_for_max_minutes(torchrun, bundle, data, tmp_path):
    settings = TINY_SETTINGS | {"max_iterations": None, "max_minutes": 0.05, "device": None}
    assert_success(torchrun(2, bundle, "train", {}, **settings, dataset_dir=data, output_dir=tmp_path / "run"))
    assert_ranks_agree(tmp_path, 2)


@pytest.mark.slow
def test_ranks_shard_the_cases_and_count_each_once(torchrun, bundle, weights_3d, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)  # So that the ranks too are on the CPU.
    scans = write_scans(tmp_path / "scans", labeled=6, total=6, size=(15, 12, 10), values=(0, 7))
    settings = {"weights": weights_3d, "dataset_dir": scans, "precision": "float32"}
    scoring = settings | {"split": "patients", "test_cases": [f"case{index}" for index in range(5)]}
    assert_success(torchrun(2, bundle, "evaluate", **scoring))
    (multi_process,) = (bundle / "evaluations").iterdir()
    single_process = semiseg.evaluate(bundle, **scoring, device="cpu")
    assert read_json(multi_process / "summary.json")["num_cases"] == 5
    assert (multi_process / "cases.csv").read_text() == (single_process / "cases.csv").read_text()

    assert "Wrote 6 of 6 masks" in assert_success(torchrun(2, bundle, "inference", **settings))
    (multi_process,) = (bundle / "predictions").iterdir()
    single_process = semiseg.predict(bundle, **settings, device="cpu")
    assert (multi_process / "volumes.csv").read_text() == (single_process / "volumes.csv").read_text()
    for index in range(6):
        assert (
            read_nifti(multi_process / f"case{index}.nii.gz") == read_nifti(single_process / f"case{index}.nii.gz")
        ).all()
    semiseg.predict(bundle, **settings, output_dir=multi_process)  # The manifest lists the masks of every rank.


def test_torchrun_and_the_multi_gpu_config_each_need_the_other(train, monkeypatch):
    with pytest.raises(InputError, match="needs torchrun"):
        semiseg.join_ranks()
    monkeypatch.setattr(os, "environ", os.environ | {"TORCHELASTIC_RUN_ID": "1", "WORLD_SIZE": "2"})
    with pytest.raises(InputError, match="also needs the bundle's multi_gpu_train"):
        train()
