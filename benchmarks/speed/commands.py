"""Commands, each as a process of its own, from start to exit."""

import subprocess
import sys
import time
from contextlib import suppress
from statistics import median

import psutil

from benchmarks.speed.bench import Bench, Timing

AT_LEAST_SECONDS = 2


def time_command(bench: Bench, *arguments: object) -> Timing:
    """`python` with these arguments. Each `...` among them becomes a new path."""
    durations, peak_bytes = list[float](), 0
    while sum(durations) < AT_LEAST_SECONDS:
        command = [sys.executable, *(str(bench.create_output_path() if item is ... else item) for item in arguments)]
        start = time.perf_counter()
        process = psutil.Popen(command, stdout=sys.stdout, stderr=sys.stdout)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.01)
        durations.append(time.perf_counter() - start)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
    return Timing(median(durations), peak_bytes / 1e9)


def time_help(bench: Bench) -> Timing:
    return time_command(bench, "-m", "semiseg", "--help")


def time_bundle_start(bench: Bench) -> Timing:
    config = bench.bundle / "configs" / "inference.yaml"
    settings = ("--dataset_dir", bench.scan, "--output_dir", ..., "--device", bench.device)
    return time_command(bench, "-m", "monai.bundle", "run", "--config_file", config, *settings)


def time_monai_import(bench: Bench) -> Timing:
    return time_command(bench, "-c", "import monai.bundle")


def time_check(bench: Bench) -> Timing:
    return time_command(bench, "-m", "semiseg", "check", bench.data, "--output_dir", ...)


def time_new(bench: Bench) -> Timing:
    return time_command(bench, "-m", "semiseg", "new", ..., "--dataset_dir", bench.data)


def time_score(bench: Bench) -> Timing:
    return time_command(bench, "-m", "semiseg", "score", bench.masks, bench.data / "labels", "--output_dir", ...)


def time_pack(bench: Bench) -> Timing:
    return time_command(bench, "-m", "semiseg", "pack", bench.bundle, "--output_dir", ...)
