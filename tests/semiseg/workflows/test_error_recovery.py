"""Each failure ends in recovery, or in a short message with its fix. test_distributed.py covers a killed rank."""

import errno
import os
import shlex
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import semiseg
from common.base.output_directory import OutputDirectory
from common.datasets.index import index_dataset
from semiseg import InputError
from semiseg.console import format_error
from tests.support import (
    ROOT,
    TINY_SETTINGS,
    AtIteration,
    build_command,
    build_component,
    have_same_weights,
    load_stored,
    run_command,
    signal_at_iteration,
    write_nifti,
)

# Runs MONAI's command, and is killed when the third file with a given suffix is half written.
KILLED_WHILE_WRITING = """
import itertools, os, runpy, signal, sys, time, torch
suffix, save, counter = sys.argv.pop(1), torch.save, itertools.count(1)
def save_half(value, file):
    save(value, file)
    if file.name.endswith(suffix) and next(counter) == 3:
        file.truncate(file.tell() // 2)
        time.sleep(1)  # Other threads finish the files that they have begun.
        os.kill(os.getpid(), signal.SIGKILL)
torch.save = save_half
runpy.run_module("monai.bundle", run_name="__main__")
"""


def format_flags(**settings):
    return [
        token
        for name, value in (TINY_SETTINGS | settings).items()
        for token in (f"--{name}", "$None" if value is None else value)
    ]


def flip_bit(path):
    """Flip one bit in the largest tensor's values, which PyTorch does not detect."""
    content = bytearray(path.read_bytes())
    file = load_stored(path)
    tensor = file["image"] if "image" in file else max(file["model"].values(), key=torch.numel)
    content[content.index(tensor.numpy().tobytes()) + 1] ^= 1
    path.write_bytes(content)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:1000])


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["checkpoint.pt", ".pt"], ids=["checkpoint", "cache"])
def test_a_kill_during_a_write_loses_nothing_finished(train, bundle, data, tmp_path, capsys, suffix):
    directories = {"output_dir": tmp_path / "run", "cache_dir": tmp_path / "cache"}
    arguments = build_command(bundle, "train", *format_flags(dataset_dir=data, checkpoint_seconds=1e-9, **directories))[
        3:
    ]
    assert run_command([sys.executable, "-c", KILLED_WHILE_WRITING, suffix, *arguments]).returncode == -signal.SIGKILL
    assert len(list(tmp_path.rglob(".partial-*"))) == 1
    cached = {path: path.stat().st_ino for path in (tmp_path / "cache" / "scans").glob("[!.]*.pt")}

    assert have_same_weights(train(**directories), train())
    assert ("Resuming from iteration 2" in capsys.readouterr().out) == (suffix == "checkpoint.pt")
    assert len(cached) >= 2
    assert all(path.stat().st_ino == inode for path, inode in cached.items())
    assert not list(tmp_path.rglob(".partial-*"))


def test_a_full_disk_is_named_and_the_last_checkpoint_stays(train, tmp_path, monkeypatch, capsys):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    fill_disk = AtIteration(3, lambda _: monkeypatch.setattr(os, "fsync", raise_disk_full))
    with pytest.raises(OSError, match="space") as error:
        train(output_dir=tmp_path / "run", checkpoint_seconds=0, **{"train#handlers": [fill_disk]})
    monkeypatch.undo()
    assert format_error(error.value).startswith(f"Error: {tmp_path / 'run' / 'checkpoint.pt'}: No space left")
    assert "Free some space" in format_error(error.value)
    assert not list(tmp_path.rglob(".partial-*"))
    assert have_same_weights(train(output_dir=tmp_path / "run"), train())
    assert "Resuming from iteration 2" in capsys.readouterr().out


def run_in_mount_namespace(script):
    """Run a shell script in a private mount namespace. File permissions would not stop root."""
    shell = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else []), "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*shell, "mount -t tmpfs none /mnt"]).returncode:
        pytest.skip("this user cannot create a mount namespace")
    output = run_command([*shell, script], cwd=ROOT).stdout
    assert "Traceback" not in output, output
    return output


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's mounts")
@pytest.mark.parametrize("setting", ["output_dir", "cache_dir"])
def test_a_full_file_system_ends_in_a_message_and_the_run_resumes_later(train, bundle, data, tmp_path, setting):
    checkpoint = train(output_dir=tmp_path / "elsewhere") / "checkpoint.pt"
    size = checkpoint.stat().st_size * 3 // 2 + 20_000 if setting == "output_dir" else 20_000
    (disk := tmp_path / "disk").mkdir()
    training = shlex.join(
        build_command(bundle, "train", *format_flags(dataset_dir=data, checkpoint_seconds=1e-9, **{setting: disk}))
    )
    mount = f"mount -t tmpfs none {shlex.quote(str(disk))} -o"
    output = run_in_mount_namespace(
        f"{mount} size={size}; {training}; echo Status $?; {mount} remount,size=50m; {training}"
    )
    full, freed = output.split("Status 1\n")
    assert full.splitlines()[-1].startswith(f"Error: {disk}")
    assert "No space left on device. Free some space" in full.splitlines()[-1]
    assert ("Resuming from iteration" in freed) == (setting == "output_dir")
    assert "Test: " in freed


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's mounts")
def test_read_only_data_bundle_and_cache_need_only_an_output_dir(train, bundle, data, tmp_path):
    train(cache_dir=tmp_path / "cache", output_dir=tmp_path / "first")
    directories = [shlex.quote(str(directory)) for directory in (bundle, data, tmp_path / "cache")]
    training = shlex.join(build_command(bundle, "train", *format_flags(dataset_dir=data, cache_dir=tmp_path / "cache")))
    output = run_in_mount_namespace(
        "".join(f"mount --bind -o ro {directory} {directory}; " for directory in directories)
        + f"{training}; echo Status $?; {training} --output_dir {shlex.quote(str(tmp_path / 'second'))}"
    )
    error_line = output.split("Status 1\n")[0].splitlines()[-1]
    assert error_line.startswith(f"Error: {bundle / 'runs'}")
    assert "--output_dir" in error_line
    assert have_same_weights(tmp_path / "first", tmp_path / "second")


def test_weights_that_cannot_be_installed_are_not_lost(train, bundle, capsys):
    (bundle / "models").touch()
    with pytest.raises(InputError, match="weights are saved") as error:
        train()
    (directory,) = (bundle / "runs").iterdir()
    assert f"--output_dir {directory} " in str(error.value)
    assert (train(output_dir=directory) / "summary.json").exists()
    assert "nothing more to train" in capsys.readouterr().out


@pytest.mark.parametrize("corrupt", [flip_bit, truncate_file])
def test_a_corrupt_checkpoint_is_named_and_the_previous_one_is_used(train, tmp_path, capsys, corrupt):
    directory = tmp_path / "run"
    with pytest.raises(SystemExit):
        train(output_dir=directory, checkpoint_seconds=0, **signal_at_iteration(3))
    corrupt(directory / "checkpoint.pt")
    with pytest.raises(InputError, match=r"checkpoint\.pt is damaged.*continues from checkpoint-previous\.pt"):
        train(output_dir=directory)
    with pytest.raises(InputError, match=r"checkpoint\.pt is damaged"):
        train(weights=directory / "checkpoint.pt")
    (directory / "checkpoint.pt").unlink()
    assert have_same_weights(train(output_dir=directory), train())
    assert "Resuming from iteration 2" in capsys.readouterr().out
    assert not (directory / "checkpoint-previous.pt").exists()


def test_a_changed_record_is_named_and_the_run_resumes_once_it_is_restored(train, tmp_path):
    record = tmp_path / "run" / "settings.json"
    with pytest.raises(SystemExit):
        train(output_dir=record.parent, **signal_at_iteration(2))
    before = record.read_bytes()
    for corrupt in (lambda: record.write_bytes(before + b"\n"), record.unlink):
        corrupt()
        with pytest.raises(InputError, match=r"settings\.json is missing, or has changed.*Restore it"):
            train(output_dir=record.parent)
    record.write_bytes(before)
    assert have_same_weights(train(output_dir=record.parent), train())


def test_a_corrupt_model_is_rebuilt_from_the_last_checkpoint(train):
    directory = train()
    before = (directory / "model.pt").read_bytes()
    flip_bit(directory / "model.pt")
    with pytest.raises(InputError, match=r"model\.pt is damaged.*continues from checkpoint\.pt"):
        train()
    (directory / "model.pt").unlink()
    assert (train(**{"train#handlers": [AtIteration(1, pytest.fail)]}) / "model.pt").read_bytes() == before


def create_loader(data, cache_dir):
    dataset = build_component("train#dataset", dataset_dir=data, cache_dir=cache_dir, **TINY_SETTINGS)
    return lambda: [scan.image.clone() for scan in dataset.load(index_dataset(data).cases)]


@pytest.mark.parametrize("corrupt", [flip_bit, truncate_file])
def test_a_corrupt_cache_is_rebuilt(data, tmp_path, corrupt):
    expected = create_loader(data, tmp_path / "cache")()
    for path in (tmp_path / "cache" / "scans").iterdir():
        corrupt(path)
    torch.testing.assert_close(create_loader(data, tmp_path / "cache")(), expected, rtol=0, atol=0)


def test_concurrent_runs_on_one_cache_create_each_entry_once(data, tmp_path, monkeypatch):
    read_paths, read_scan = [], semiseg.LoadScand.__call__

    def record_read(self, item):
        read_paths.append(str(item["image"]))
        return read_scan(self, item)

    monkeypatch.setattr(semiseg.LoadScand, "__call__", record_read)
    loaders = [create_loader(data, tmp_path / "cache") for _ in range(3)]
    with ThreadPoolExecutor(3) as executor:
        first, *others = executor.map(lambda job: job(), loaders)
    assert len(read_paths) == len(set(read_paths)) == 7
    torch.testing.assert_close(others, [first, first], rtol=0, atol=0)


def test_a_second_command_cannot_lock_the_directory_and_the_first_continues(train, bundle, data, tmp_path):
    weights = train() / "model.pt"

    def start_second_command(trainer):
        for job in (semiseg.evaluate, semiseg.predict):
            with pytest.raises(InputError, match=r"another process.*choose another output_dir"):
                job(bundle, dataset_dir=data, weights=weights, output_dir=trainer.output_dir)

    assert have_same_weights(
        weights.parent, train(output_dir=tmp_path / "run", **{"train#handlers": [AtIteration(2, start_second_command)]})
    )
    with OutputDirectory(tmp_path / "busy").lock(), pytest.raises(InputError, match="another process"):
        train(output_dir=tmp_path / "busy")
    mask = write_nifti(tmp_path / "mask.nii", np.eye(4, dtype=np.uint8)[..., None])
    with OutputDirectory(tmp_path / "busy").lock(), pytest.raises(InputError, match="another process"):
        semiseg.score(mask, mask, tmp_path / "busy")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems fail the allocation or swap")
def test_a_patch_too_large_for_the_jobs_memory_raises_before_the_oom_killer_runs(train, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "500")
    with pytest.raises(
        InputError, match=r"4 patches of \[2048, 2048\] does not fit in this job's 0\.5 GB\. Lower patch_size"
    ):
        train(output_dir=tmp_path / "run", patch_size=[2048, 2048], width=64)
    monkeypatch.undo()
    assert (train(output_dir=tmp_path / "run") / "model.pt").exists()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_patch_too_large_for_the_gpu_raises(train):
    with pytest.raises(InputError, match="does not fit in the GPU's memory"):
        train(device="cuda", patch_size=[8192, 8192], width=512)


def test_an_out_of_memory_error_outside_training_ends_in_a_message():
    with pytest.raises(RuntimeError) as error:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert "out of memory" in format_error(error.value)


def test_weights_checkpoints_and_cache_entries_are_loaded_without_running_code(train, bundle, data, monkeypatch):
    with pytest.raises(SystemExit):
        train(**signal_at_iteration(2))
    monkeypatch.setattr(torch, "load", load := Mock(wraps=torch.load))
    weights = train() / "model.pt"
    train(weights=weights)
    semiseg.evaluate(bundle, dataset_dir=data)
    semiseg.predict(bundle, dataset_dir=data / "c5")
    assert load.call_args_list
    assert all(call.kwargs["weights_only"] is True for call in load.call_args_list)
