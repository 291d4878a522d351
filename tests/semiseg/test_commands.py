"""The commands as users type them, each in a separate process."""

import random
import signal
import subprocess
import time

import pytest
import torch

from tests.support import build_command, copy_bundle, have_same_weights, load_stored, read_json, run_command


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mcf_la", "mcf_pancreas", "admt_acdc", "admt_la", "admt_pancreas"])
def test_the_demo_converges_and_logs_that_it_is_a_demo(tmp_path, name):
    bundle = copy_bundle(tmp_path / "bundle", name)
    result = run_command(build_command(bundle, "train"), cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    assert result.stdout.index("This is a demo") < result.stdout.index("Cases:")
    assert "That was a demo" in result.stdout.splitlines()[-1]
    (directory,) = (bundle / "runs").iterdir()
    assert read_json(directory / "summary.json")["mean"]["dice"] >= 0.85
    assert not (bundle / "models").exists()


@pytest.mark.parametrize(
    ("arguments", "last_line"),
    [
        (["--max_iteration", 3], "max_iteration: did you mean max_iterations?"),
        pytest.param(["--dataset_dir"], "dataset_dir: needs a path", marks=pytest.mark.slow),
        pytest.param(["--dataset_dir", "missing #1"], "missing #1.", marks=pytest.mark.slow),
        pytest.param(["--optimizer#paper#nestrov", True], "'nestrov'", marks=pytest.mark.slow),
        pytest.param(["--optimizer#nesterov", True], "Set paper#nesterov or fast#nesterov", marks=pytest.mark.slow),
        pytest.param(["--optimizer#_target_", "torch.optim.SDG"], "torch.optim.SDG", marks=pytest.mark.slow),
        pytest.param(["--learning_rate", "1e30"], "Try a lower learning_rate", marks=pytest.mark.slow),
    ],
)
def test_invalid_input_ends_with_a_short_error(bundle, arguments, last_line):
    result = run_command(build_command(bundle, "train", *arguments))
    assert result.returncode == 1
    assert last_line in result.stdout.splitlines()[-1]
    assert "Traceback" not in result.stdout


@pytest.mark.slow
def test_ctrl_c_saves_a_checkpoint_although_it_closes_the_pipe(bundle, tmp_path):
    arguments = build_command(bundle, "train", "--output_dir", tmp_path / "run", "--checkpoint_seconds", 999)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        next(line for line in process.stdout if "loss=" in line)
        process.stdout.close()
        process.send_signal(signal.SIGINT)
    assert process.returncode != 0
    assert (tmp_path / "run" / "checkpoint.pt").exists()


@pytest.mark.slow
def test_a_users_module_named_common_is_reported(bundle, tmp_path):
    (tmp_path / "common.py").touch()
    result = run_command(build_command(bundle, "train"), cwd=tmp_path)
    assert "shadows semiseg's package" in result.stdout.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mcf_la", "admt_la"])
def test_the_demo_killed_at_any_moment_ends_with_identical_weights(tmp_path, name):
    bundle = copy_bundle(tmp_path / "bundle", name)
    uninterrupted, killed = tmp_path / "uninterrupted", tmp_path / "killed"
    start = time.monotonic()
    assert run_command(build_command(bundle, "train", "--output_dir", uninterrupted)).returncode == 0
    duration = time.monotonic() - start

    arguments = build_command(bundle, "train", "--output_dir", killed, "--cache_dir", tmp_path / "cache")
    generator = random.Random(0)

    def send_signal_when(condition, signal_number):
        with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            while not condition() and process.poll() is None:
                time.sleep(0.0005)
            process.send_signal(signal_number)
        return process.returncode

    def watch_for_file(directory, pattern):
        existing = set(directory.glob(pattern))
        return lambda: set(directory.glob(pattern)) - existing

    assert (
        send_signal_when(watch_for_file(tmp_path / "cache", "phantoms/*/phantom05"), signal.SIGKILL) == -signal.SIGKILL
    )
    assert send_signal_when(watch_for_file(tmp_path / "cache", "scans/*.pt"), signal.SIGKILL) == -signal.SIGKILL
    assert send_signal_when(watch_for_file(killed, "checkpoint.pt"), signal.SIGTERM) == 128 + signal.SIGTERM
    assert send_signal_when(watch_for_file(killed, ".partial-*checkpoint.pt"), signal.SIGKILL) == -signal.SIGKILL
    for _ in range(3):
        deadline = time.monotonic() + generator.uniform(0.1, 0.25) * duration  # Together less than one run.
        assert send_signal_when(lambda: time.monotonic() > deadline, signal.SIGKILL) == -signal.SIGKILL  # noqa: B023
    assert send_signal_when(watch_for_file(killed, "*model.pt"), signal.SIGKILL) == -signal.SIGKILL

    assert run_command(arguments).returncode == 0
    assert have_same_weights(uninterrupted, killed)
    teachers = (
        load_stored(directory / "checkpoint.pt")["training"].get("teachers", {})
        for directory in (uninterrupted, killed)
    )
    torch.testing.assert_close(*teachers, rtol=0, atol=0)
    first, second = (
        read_json(directory / "summary.json") | {"training": "timed"} for directory in (uninterrupted, killed)
    )
    assert first == second
    assert not list(killed.glob(".partial-*"))
