"""The exception for invalid input, its messages, and the inspection of exception chains."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

MAX_LISTED_MESSAGES = 20


class InputError(ValueError):
    """An input file or a setting is invalid. Commands print the message without a traceback.

    Args:
        args: The message, which names the file or setting and says how to fix it.
    """

    @classmethod
    def from_messages(cls, heading: str, messages: Sequence[str]) -> Self:
        """Create one error that lists `messages` below `heading`, one per line."""
        lines = list(messages[:MAX_LISTED_MESSAGES])
        if omitted_count := len(messages) - len(lines):
            lines.append(f"and {omitted_count} more")
        return cls("\n  ".join([f"{heading}:", *lines]))


def iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and each exception in its `__cause__` chain."""
    while error is not None:
        yield error
        error = error.__cause__


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether a failed allocation caused `error`. PyTorch has no exception class for this on a CPU."""
    pattern = "out of memory|can't allocate memory|not enough memory|bad_alloc"
    return any(
        isinstance(cause, MemoryError) or (isinstance(cause, RuntimeError) and re.search(pattern, str(cause)))
        for cause in iterate_causes(error)
    )


@contextmanager
def unwrap_monai_errors() -> Iterator[None]:
    """Re-raise an `InputError` or `OSError` that MONAI has wrapped in `RuntimeError`s."""
    try:
        yield
    except RuntimeError as error:
        for cause in iterate_causes(error):
            if isinstance(cause, InputError | OSError):
                raise cause from None
        raise


def summarize_error(error: BaseException, line_index: int = 0) -> str:
    """Return one line of the message of `error`. ITK states the cause last, and pydicom first."""
    return (str(error).strip() or repr(error)).splitlines()[line_index]


def create_corrupt_file_error(path: Path, reason: str) -> InputError:
    return InputError(f"{path}: cannot be read, and may be truncated or corrupt ({reason})")


def join_truncated(entries: Sequence[object], limit: int, separator: str = ", ") -> str:
    """Return the first `limit` of `entries` as text, with the count of the others."""
    omitted = f" and {len(entries) - limit} more" if len(entries) > limit else ""
    return separator.join(map(str, entries[:limit])) + omitted
