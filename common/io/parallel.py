"""Reading cases in parallel threads, within the job's CPU and memory limits."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path

from common.base.resources import get_cpu_count, get_memory_limit
from common.io.dicom import list_dicom_files
from common.io.readers import SUFFIXES_WITH_DATA_FILE, get_suffix

MAX_THREADS = 4
# The peak memory of processing a case, per byte of its compressed files, with a margin.
BYTES_PER_STORED_BYTE = 40


def choose_thread_count(files_by_case: Iterable[Iterable[Path]], processes: int = 1) -> int:
    """Return how many cases of `files_by_case` each of the host's `processes` can read at once."""
    largest_bytes = max((sum(map(_count_stored_bytes, set(files))) for files in files_by_case), default=0)
    cases_in_memory = get_memory_limit() // max(BYTES_PER_STORED_BYTE * largest_bytes, 1)
    return max(min(min(get_cpu_count(), cases_in_memory) // processes, MAX_THREADS), 1)


def _count_stored_bytes(path: Path) -> int:
    files = list(path.iterdir()) if path.is_dir() else list_dicom_files(path)
    if path.is_file() and get_suffix(path) in SUFFIXES_WITH_DATA_FILE:
        files = [path.with_suffix(suffix) for suffix in (".raw", ".raw.gz", ".zraw", ".img", ".img.gz")]
    return sum(file.stat().st_size for file in files if file.is_file())


def map_in_threads[Task, Result](
    work: Callable[[Task], Result], tasks: Sequence[Task], threads: int
) -> Iterator[Result]:
    """Yield `work(task)` for each of `tasks` in order, with at most `threads` results in memory.

    `Executor.map(buffersize=)` would hold one more, which for a large CT is gigabytes.
    """
    with ThreadPoolExecutor(threads) as executor:
        for chunk in batched(tasks, threads):  # noqa: B911
            yield from executor.map(work, chunk)
