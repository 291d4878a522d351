"""The only code that changes process-wide state: thread count, huge pages and the allocator."""

import ctypes
import os
import platform
from functools import cache

import torch

from common.base.resources import get_cpu_count

# glibc's mallopt(3) parameters.
M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = 1, -1, -3, -4
RESERVE_PER_BYTE_USED = 1.3
INFERENCE_HEAP_BYTES = 1 << 30
# A small step can set no new peak, and would then map its tensors anew each time.
MIN_TRAINING_HEAP_BYTES = 384 << 20
HAS_GLIBC = platform.libc_ver()[0] == "glibc"


def configure_process() -> None:
    """Enable huge pages and limit PyTorch to the job's CPUs. Commands call this first, and importing never does."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # PyTorch reads it at its first allocation, on Linux.
    if torch.get_num_threads() > get_cpu_count() and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(get_cpu_count())


@cache
def reserve_heap(size_bytes: int = INFERENCE_HEAP_BYTES) -> None:
    """Let tensors reuse `size_bytes` of heap memory for the lifetime of the process. Only glibc needs this.

    By default each large tensor is mapped anew, and its page faults cost as much as the
    arithmetic. A heap with no limit fragments to twice what is in use, so what does not fit the
    reserve is still mapped. Pages of the reserve cost nothing until they are used.
    """
    if not HAS_GLIBC:
        return
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.mallopt(M_MXFAST, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(size_bytes))))
    libc.mallopt(M_MMAP_MAX, 65536)
    libc.mallopt(M_MMAP_THRESHOLD, 1 << 20)  # Any higher, and smaller tensors grow the heap incrementally.


def reserve_heap_for_peak_usage() -> None:
    """Reserve slightly more than the difference between the peak and the current resident memory."""
    if HAS_GLIBC:
        with open("/proc/self/status") as status:
            kibibytes = {line.split(":")[0]: int(line.split()[1]) for line in status if line.startswith("Vm")}
        used_bytes = 1024 * (kibibytes.get("VmHWM", 0) - kibibytes["VmRSS"])
        reserve_heap(max(int(RESERVE_PER_BYTE_USED * used_bytes), MIN_TRAINING_HEAP_BYTES))
