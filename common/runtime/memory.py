"""Limits on allocated memory and on the resident pages of memory-mapped scans."""

import ctypes
import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
from torch import Tensor


class PageCacheLimiter:
    """Releases the pages of memory-mapped scans once they exceed `budget_bytes`. The next read maps them again.

    Linux attributes every page that was ever read to the process, and schedulers kill jobs by that count. Other systems
    manage such pages themselves.
    """

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self._tensors: list[Tensor] = []
        self._total_bytes = 0
        self._baseline_bytes: int | None = None

    def add(self, mapped: Tensor) -> None:
        """Track `mapped`. It must be file-backed and never written to, or releasing its pages would lose values."""
        self._tensors.append(mapped)
        self._total_bytes += mapped.nbytes

    def release_pages(self) -> None:
        if sys.platform != "linux" or self._total_bytes <= self.budget_bytes:
            return
        if self._baseline_bytes is None or _get_mapped_bytes() - self._baseline_bytes > self.budget_bytes:
            madvise = ctypes.CDLL(None).madvise
            madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
            for storage in (tensor.untyped_storage() for tensor in self._tensors):
                page_offset = storage.data_ptr() % mmap.PAGESIZE
                madvise(storage.data_ptr() - page_offset, storage.nbytes() + page_offset, mmap.MADV_DONTNEED)
            self._baseline_bytes = _get_mapped_bytes()


def _get_mapped_bytes() -> int:
    return psutil.Process().memory_info().shared


@contextmanager
def limit_allocations(size_bytes: int) -> Iterator[None]:
    """Make allocations fail beyond a process size of `size_bytes`. Linux would overcommit, then kill the process."""
    if sys.platform != "linux":
        yield
        return
    process = psutil.Process()
    (soft_limit, hard_limit), memory = process.rlimit(psutil.RLIMIT_DATA), process.memory_info()
    # The limit is on address space, of which mapped scans and the heap reserve have far more than is resident.
    limit = memory.data + max(size_bytes - (memory.rss - memory.shared), 0)
    process.rlimit(psutil.RLIMIT_DATA, (limit if soft_limit < 0 else min(limit, soft_limit), hard_limit))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_DATA, (soft_limit, hard_limit))
