"""What the benchmarks share."""

import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from common.runtime.device import has_bfloat16

BUNDLES = Path(__file__).parents[1] / "bundles"


def run_in_new_process[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """So that neither implementation inherits the other's allocator settings or peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def initialize_process(log: Path, with_huge_pages: bool) -> None:
    """Redirect output to `log`, and fix huge pages, which reading a semiseg config would enable for the peers too."""
    os.environ["THP_MEM_ALLOC_ENABLE"] = str(int(with_huge_pages))
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())


def read_clock(device: str) -> float:
    if device.startswith("cuda"):
        torch.cuda.synchronize(device)
    return time.perf_counter()


def get_peak_gigabytes(device: str) -> float:
    if device.startswith("cuda"):
        return torch.cuda.max_memory_allocated(device) / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def describe_machine(device: str) -> str:
    name = torch.cuda.get_device_name(device) if device.startswith("cuda") else torch.cpu.get_capabilities()["cpu_name"]
    bfloat16 = "with" if has_bfloat16(torch.device(device)) else "without"
    return f"{name}, {torch.get_num_threads()} threads, {bfloat16} bfloat16 instructions, torch {torch.__version__}"
