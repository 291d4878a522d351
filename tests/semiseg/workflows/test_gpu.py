"""What a GPU needs of training. The tests that take a real one are skipped without CUDA."""

from contextlib import nullcontext

import pytest
import torch

import semiseg
from benchmarks.gpu import Stage, run_stages
from benchmarks.operators import count_operator_calls
from common.reports.curves import read_curves
from tests.step_handlers import STEPS, FinishedError, OnMetaDevice, StepRecorder
from tests.support import (
    TINY_SETTINGS,
    AtIteration,
    copy_bundle,
    load_stored,
    read_json,
    read_nifti,
    write_dataset,
    write_scans,
)


@pytest.fixture(params=["mcf_la", "admt_la", "admt_acdc", "planned"])
def train_bundle(request, tmp_path):
    """A few steps of a bundle, with its augmentation and with both of AD-MT's views."""
    if request.param == "planned":
        data = write_scans(tmp_path / "data")
        bundle = semiseg.new(tmp_path / "bundle", data)
        settings = {"width": 8, "largest_component": False}  # The foreground estimator copies masks to the host.
    else:
        data = write_dataset(tmp_path / "data", size=(20, 18, 12))
        bundle, settings = copy_bundle(tmp_path / "bundle", request.param), TINY_SETTINGS | {"split": "patients"}
        settings |= {"patch_size": [16, 16] if request.param == "admt_acdc" else [8, 8, 8]}
    settings |= {"dataset_dir": data, "max_iterations": STEPS, "warmup_iterations": 0}
    settings |= {} if request.param == "mcf_la" else {"max_turn": 1}
    return lambda **more: semiseg.train(bundle, **settings | more)


@pytest.fixture
def train_on_meta(monkeypatch):
    monkeypatch.setattr("common.training.trainer.autocast", lambda *_: nullcontext())  # The meta device has none.

    def get_exit_cause(train, **options):
        with pytest.raises(RuntimeError) as error:
            train(device="cpu", **{"train#handlers": [OnMetaDevice(**options)]})
        return error.value.__cause__

    return get_exit_cause


def test_drawing_a_batch_and_stepping_make_no_transfer_to_the_host(train_on_meta, train_bundle):
    if not isinstance(cause := train_on_meta(train_bundle), FinishedError):
        raise cause


@pytest.mark.parametrize("transfer", [torch.Tensor.item, torch.Tensor.cpu])
def test_a_transfer_is_detected(train_on_meta, train, transfer):
    assert "meta tensor" in str(train_on_meta(train, after_step=lambda losses: transfer(losses["loss"])))


@pytest.mark.parametrize("name", ["admt_acdc", "mcf_la"])
def test_the_operator_calls_of_a_step_do_not_grow_with_the_batch_size(tmp_path, name):
    data, bundle = write_dataset(tmp_path / "data", size=(20, 18, 12)), copy_bundle(tmp_path / "bundle", name)
    settings = TINY_SETTINGS | {"dataset_dir": data, "split": "patients", "max_iterations": 1000, "width": 8}
    settings |= {"patch_size": [8, 8, 8]} if name == "mcf_la" else {"teachers": "first"}
    small, large = (
        count_operator_calls(bundle, 4, **settings, labeled_batch_size=size, unlabeled_batch_size=size)
        for size in (2, 16)
    )
    assert min(large) == min(small)  # Once a second, a step also reads the losses.


def test_steps_of_one_phase_are_the_same_program(train_bundle):
    recorder = StepRecorder()
    train_bundle(device="cpu", max_iterations=12, **{"train#handlers": [recorder]})
    replayed = [traces[1:] for traces in recorder.traces.values() if len(traces) > 2]  # The first step is not captured.
    assert replayed
    for first, *others in replayed:
        assert all(trace == first for trace in others)


@pytest.mark.slow
def test_the_gpu_script_records_each_stage_stops_at_its_timeout_and_resumes(tmp_path):
    stages = {"good": ["platform"], "bad": ["no_such_module"], "slow": ["timeit", "-n1", "import time; time.sleep(60)"]}
    stages = {name: Stage(arguments) for name, arguments in (stages | {"late": ["platform"]}).items()}
    assert run_stages(stages, tmp_path, 10) == {
        "good": "passed",
        "bad": "failed",
        "slow": "timed out",
        "late": "not started",
    }
    assert "No module named" in (tmp_path / "bad.log").read_text()
    assert set(
        run_stages(dict.fromkeys(["good"], stages["bad"]) | {"slow": stages["good"]}, tmp_path, 10).values()
    ) == {"passed"}


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
class TestOnAGpu:
    def test_a_step_never_waits_for_the_gpu(self, train_bundle):
        def forbid_waiting(trainer):
            step = trainer.step

            def strict_step(batch):
                torch.cuda.set_sync_debug_mode("error")
                try:
                    return step(batch)
                finally:
                    torch.cuda.set_sync_debug_mode("default")

            trainer.step = strict_step

        run = train_bundle(device="cuda", precision=None, **{"train#handlers": [AtIteration(1, forbid_waiting)]})
        assert (run / "model.pt").exists()

    def test_graph_replay_gives_the_losses_of_eager_steps(self, train_bundle, tmp_path, monkeypatch):
        replays, replay = [], torch.cuda.CUDAGraph.replay
        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
        settings = {"device": "cuda", "precision": "float32", "max_iterations": 16}
        eager, graphed = (
            read_curves(train_bundle(**settings, cuda_graphs=flag, output_dir=tmp_path / str(flag)))["train/loss"]
            for flag in (False, True)
        )
        assert 8 <= len(replays) < 16
        assert graphed == pytest.approx(eager, rel=0.02)

    def test_a_run_with_graphs_resumes(self, train_bundle, tmp_path):
        settings = {"device": "cuda", "precision": "float32", "max_iterations": 16, "cuda_graphs": True}
        train_bundle(**settings, pause_at=9)
        runs = train_bundle(**settings), train_bundle(**settings, output_dir=tmp_path / "uninterrupted")
        torch.testing.assert_close(*(load_stored(run / "model.pt")["model"] for run in runs), atol=1e-3, rtol=1e-2)

    @pytest.mark.parametrize("cuda_graphs", [False, True])
    @pytest.mark.parametrize("name", ["mcf_la", "admt_acdc"])
    def test_the_demo_learns(self, tmp_path, name, cuda_graphs):
        run = semiseg.train(copy_bundle(tmp_path / "bundle", name), device="cuda", cuda_graphs=cuda_graphs)
        assert read_json(run / "summary.json")["mean"]["dice"] >= 0.85

    def test_masks_are_those_of_the_cpu(self, bundle, weights_3d):
        settings = {"weights": weights_3d, "dataset_dir": weights_3d.parents[3] / "data" / "c5", "precision": "float32"}
        on_cpu, on_gpu = (
            read_nifti(semiseg.predict(bundle, **settings, device=device) / "c5.nii.gz") for device in ("cpu", "cuda")
        )
        assert (on_cpu != on_gpu).sum() < 0.05 * (on_cpu > 0).sum()
