"""The contract of every registered method."""

from contextlib import nullcontext

import pytest
import torch

import semiseg
from semiseg.methods.registry import get_method, list_methods
from tests.step_handlers import STEPS, FinishedError, OnMetaDevice, StepRecorder
from tests.support import AtIteration, have_same_weights, load_stored, read_json, write_scans

QUICK_METHODS = ("admt", "mcf", "bcp")
SHORT_RUN = {"max_iterations": 6, "width": 2, "levels": 2, "device": "cpu", "precision": "float32"}
SHORT_RUN["warmup_iterations"] = 0  # The planned minimum would leave one semi-supervised step.


@pytest.fixture(
    params=[pytest.param(name, marks=() if name in QUICK_METHODS else pytest.mark.slow) for name in list_methods()]
)
def method(request):
    return request.param


@pytest.fixture(params=[2, pytest.param(3, marks=pytest.mark.slow)], ids=["2D", "3D"])
def spatial_dims(request):
    return request.param


@pytest.fixture
def train(tmp_path, method, spatial_dims):
    """Train a bundle that is planned for tiny scans with three classes."""
    scans = write_scans(tmp_path / "scans", labeled=2, total=4, size=(20, 18, 12)[:spatial_dims])
    bundle = semiseg.new(tmp_path / "bundle", scans, method)
    return lambda name, **settings: semiseg.train(
        bundle, dataset_dir=scans, output_dir=tmp_path / name, **SHORT_RUN | settings
    )


def test_a_method_trains_and_resumes_exactly(train, method, spatial_dims, capsys):
    uninterrupted = train("uninterrupted")
    stored, record = load_stored(uninterrupted / "model.pt"), read_json(uninterrupted / "settings.json")
    assert record["components"]["train"]["trainer"]["_target_"] == get_method(method).trainer
    assert len(stored["plan"]["patch_size"]) == spatial_dims
    assert all(tensor.isfinite().all() for tensor in stored["model"].values())

    train("resumed", pause_at=4)  # After the warm-up, so that the checkpoint includes semi-supervised steps.
    assert have_same_weights(train("resumed"), uninterrupted)
    assert "Resuming from iteration 4" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("use_unlabeled", [True, False])
def test_a_method_gets_unlabelled_data_only_if_it_is_enabled(train, use_unlabeled):
    unlabeled_counts, initial_parameters = [], []

    def record_batches(trainer):
        compute_losses = trainer.losses
        trainer.losses = lambda batch: unlabeled_counts.append(batch.num_unlabeled) or compute_losses(batch)
        initial_parameters.extend(parameter.detach().clone() for parameter in trainer.network.parameters())

    def check_update(trainer):
        assert not all(map(torch.equal, initial_parameters, trainer.network.parameters(), strict=True))

    handlers = [AtIteration(1, record_batches), AtIteration(6, check_update)]
    run = train("run", use_unlabeled=use_unlabeled, **{"train#handlers": handlers})
    assert len(unlabeled_counts) == 5
    assert any(unlabeled_counts) == use_unlabeled
    assert (run / "model.pt").exists()


@pytest.mark.slow
def test_a_step_reads_nothing_on_the_host(train, monkeypatch):
    monkeypatch.setattr("common.training.trainer.autocast", lambda *_: nullcontext())  # The meta device has none.
    loss_names = set()
    # The foreground estimator copies masks to the host between steps.
    settings = {"max_iterations": STEPS, "largest_component": False, "foreground_share": 0}
    with pytest.raises(RuntimeError) as error:
        train("run", **settings, **{"train#handlers": [OnMetaDevice(loss_names.update)]})
    if not isinstance(error.value.__cause__, FinishedError):
        raise error.value
    assert "unlabeled" in loss_names


@pytest.mark.slow
def test_the_steps_of_one_phase_run_the_same_operators(train):
    recorder, declarations = StepRecorder(), []
    read_declaration = AtIteration(1, lambda trainer: declarations.append(vars(type(trainer))["is_capturable"]))
    train("run", max_iterations=12, **{"train#handlers": [recorder, read_declaration]})
    assert declarations == [True]
    replayed = [traces[1:] for traces in recorder.traces.values()]  # The first step of a phase is not captured.
    assert sum(map(len, replayed)) >= 7
    assert all(trace == traces[0] for traces in replayed for trace in traces)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["paper", "fast"])
@pytest.mark.parametrize(
    "name", [f"{method}_{dataset}" for method in list_methods() for dataset in get_method(method).bundles]
)
def test_a_benchmark_bundle_trains(tmp_path, name, recipe):
    bundle, is_2d = semiseg.copy_bundle(name, tmp_path / "bundle"), name.endswith("acdc")
    scans = write_scans(tmp_path / "scans", labeled=2, total=4, values=(0, 1, 2, 3) if is_2d else (0, 1))
    settings = SHORT_RUN | {"patch_size": [16, 16] if is_2d else [8, 8, 8], "recipes#paper#window_stride": None}
    loss_names = set()
    settings["train#handlers"] = [AtIteration(6, lambda trainer: loss_names.update(trainer.state.output))]
    semiseg.train(bundle, dataset_dir=scans, recipe=recipe, split="patients", num_labeled=2, **settings)
    assert "unlabeled" in loss_names
