"""Atomic file output that never overwrites a user's file."""

import json
import os
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from common.base.errors import InputError
from common.base.hashing import compute_file_digest, compute_value_digest

MANIFEST_FILENAME = ".semiseg-journal"
LOCK_FILENAME = ".lock"
# The subdirectories for the maps that accompany predicted masks.
UNCERTAINTY_DIRECTORY, PROBABILITIES_DIRECTORY = "uncertainty", "probabilities"
PARTIAL_PREFIX = ".partial-"


@contextmanager
def write_atomically(path: Path, is_only_writer: bool = False) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` once it is complete and synced to disk.

    With `is_only_writer` (the caller holds a lock) its name is fixed, so it replaces what a killed process left.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{PARTIAL_PREFIX}{'' if is_only_writer else secrets.token_hex(4)}-{path.name}")
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except (OSError, RuntimeError) as error:
        # A failed write names no file, and `torch.save` hides it behind the failure to close its archive.
        cause = error if isinstance(error, OSError) else error.__context__
        if isinstance(cause, OSError) and cause.errno and not cause.filename:
            raise OSError(cause.errno, os.strerror(cause.errno), str(path)) from error
        raise
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def create_timestamped_directory(parent: Path) -> Path:
    """Create a new directory in `parent`, named for the current time."""
    timestamp = time.strftime("%Y-%m-%d_%H%M%S")
    parent.mkdir(parents=True, exist_ok=True)
    for attempt in count(1):
        directory = parent / (timestamp if attempt == 1 else f"{timestamp}_{attempt}")
        with suppress(FileExistsError):
            directory.mkdir()
            break
    return directory


def create_directories(directory: Path, rollback: ExitStack) -> None:
    """Create `directory` and its missing parents. `rollback` removes those that are still empty."""
    for path in [*reversed(directory.parents), directory]:
        if not path.exists():
            path.mkdir(exist_ok=True)
            rollback.callback(_remove_empty_directory, path)


def _remove_empty_directory(directory: Path) -> None:
    with suppress(OSError):  # Another process has written to it.
        directory.rmdir()


def require_empty_directory(directory: Path) -> None:
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"{directory} is not an empty directory, so it is left unchanged. Choose a new one.")


class OutputDirectory:
    """A directory in which a file is replaced only if semiseg wrote it and it is unmodified.

    A manifest records the name, origin and digest of each file. An entry is appended before its file is renamed,
    so a kill between the two cannot make the file look like a user's.

    Args:
        path: The directory.
        writer: The rank of this process. Each has a separate manifest, because appends from several hosts can
            overwrite each other.
    """

    def __init__(self, path: Path, writer: int = 0) -> None:
        self.path = path
        self._manifest_path = path / f"{MANIFEST_FILENAME}{writer or ''}"
        self._read_manifests()

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other commands from the directory, and delete the partial files of a killed one."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / LOCK_FILENAME).acquire(timeout=0)
        except Timeout as error:
            raise InputError(
                f"output_dir: another process is writing to {self.path}. Wait for it, or choose another output_dir."
            ) from error
        with lock:
            self._read_manifests()
            for directory in (self.path, self.path / UNCERTAINTY_DIRECTORY, self.path / PROBABILITIES_DIRECTORY):
                for partial_file in directory.glob(f"{PARTIAL_PREFIX}*"):
                    partial_file.unlink()
            try:
                yield
            finally:
                with suppress(OSError):  # Windows removes it only on release.
                    (self.path / LOCK_FILENAME).unlink()

    def check_unmodified(self, *names: str, origin: str = "") -> None:
        """Raise `InputError` if a file in `names` exists and is not semiseg's unmodified output for `origin`."""
        for name in names:
            path = self.path / name
            if os.path.lexists(path) and not (path.is_file() and _hash_origin(origin) in self._find_origins(path)):
                raise InputError(
                    f"{path} was not written by semiseg{f' from {origin}' if origin else ''}, or has changed since, "
                    "so it is left unchanged. Move it, or choose another output_dir."
                )

    @contextmanager
    def write_atomically(self, name: str, origin: str = "", keep_as: str | None = None) -> Iterator[Path]:
        """Yield a temporary path that becomes the file `name`, made from `origin`. The old file moves to `keep_as`."""
        with write_atomically(self.path / name) as temporary_path:
            yield temporary_path
            self.check_unmodified(name, origin=origin)
            self._append_entry(name, origin, temporary_path)
            if keep_as and (self.path / name).exists():
                self.check_unmodified(keep_as, origin=origin)
                self._append_entry(keep_as, origin, self.path / name)
                (self.path / name).replace(self.path / keep_as)

    def owns_file(self, path: Path) -> bool:
        """Return whether `path` is semiseg's unmodified output, for any origin."""
        return bool(self._find_origins(path))

    def write_text(self, name: str, text: str) -> None:
        with self.write_atomically(name) as path:
            path.write_text(text, encoding="utf-8", newline="")

    def _read_manifests(self) -> None:
        self._entries: dict[str, set[tuple[str, str]]] = defaultdict(set)
        for manifest in self.path.glob(f"{MANIFEST_FILENAME}*"):
            for line in manifest.read_bytes().splitlines():
                with suppress(ValueError):  # A kill or a full disk truncated this line.
                    name, origin, digest = json.loads(line)
                    self._entries[name].add((origin, digest))

    def _find_origins(self, path: Path) -> set[str]:
        """Return the origin digests of the manifest entries that match the current content of `path`."""
        entries = self._entries.get(path.relative_to(self.path).as_posix(), ())
        current_digest = compute_file_digest(path) if entries else None
        return {origin for origin, digest in entries if digest == current_digest}

    def _append_entry(self, name: str, origin: str, content: Path) -> None:
        entry = (_hash_origin(origin), compute_file_digest(content))
        with self._manifest_path.open("a") as manifest:
            manifest.write(f"\n{json.dumps([name, *entry])}")  # The leading newline ends a truncated line.
            manifest.flush()
            os.fsync(manifest.fileno())
        self._entries[name].add(entry)


def _hash_origin(origin: str) -> str:
    return compute_value_digest(origin)[:16]


def find_unmodified_outputs(root: Path, files: Sequence[Path]) -> set[Path]:
    """Return the `files` below `root` that are semiseg's unmodified output."""
    parents = {parent for directory in {file.parent for file in files} for parent in (directory, *directory.parents)}
    with_manifest = [path for path in parents if path.is_relative_to(root) and any(path.glob(f"{MANIFEST_FILENAME}*"))]
    outputs = map(OutputDirectory, with_manifest)
    return {file for output in outputs for file in files if file.is_relative_to(output.path) and output.owns_file(file)}
