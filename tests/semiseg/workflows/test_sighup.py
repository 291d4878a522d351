"""A run saves a checkpoint when its terminal closes, unless it was started under nohup."""

import os
import signal
import subprocess
import termios

import pytest

from tests.support import build_command, load_stored, signal_at_iteration


@pytest.fixture
def set_sighup_handler():
    """The handler is inherited, and is SIG_IGN if the tests themselves run under nohup."""
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, previous)


def test_sighup_saves_the_current_step(train, tmp_path, set_sighup_handler):
    set_sighup_handler(lambda *_: pytest.fail("The run installed no SIGHUP handler."))
    with pytest.raises(SystemExit) as stop:
        train(output_dir=tmp_path / "run", **signal_at_iteration(2, signal.SIGHUP))
    assert stop.value.code == 129
    assert load_stored(tmp_path / "run" / "checkpoint.pt")["provenance"]["iteration"] == 2


def test_a_run_under_nohup_ignores_sighup(train, set_sighup_handler):
    set_sighup_handler(signal.SIG_IGN)
    run_directory = train(max_iterations=4, **signal_at_iteration(2, signal.SIGHUP))
    assert load_stored(run_directory / "model.pt")["provenance"]["iteration"] == 4


@pytest.mark.slow
@pytest.mark.usefixtures("set_sighup_handler")
@pytest.mark.parametrize("open_descriptors", [os.openpty, os.pipe], ids=["terminal", "pipe"])
def test_sighup_saves_a_checkpoint_although_the_output_is_closed(bundle, tmp_path, open_descriptors):
    arguments = build_command(bundle, "train", "--output_dir", tmp_path / "run", "--checkpoint_seconds", 999)
    reader, writer = open_descriptors()
    if os.isatty(writer):
        termios.tcsetwinsize(writer, (24, 120))  # tqdm prints no progress bar to a terminal of size 0.
    with subprocess.Popen(arguments, stdout=writer, stderr=writer) as process:
        os.close(writer)
        with open(reader, errors="replace") as output:
            next(line for line in output if "loss=" in line)
        process.send_signal(signal.SIGHUP)
    assert process.returncode == 129
    assert load_stored(tmp_path / "run" / "checkpoint.pt")["provenance"]["iteration"] > 0
    assert not (tmp_path / "run" / "model.pt").exists()
