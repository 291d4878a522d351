"""Short error messages for the command line, where a traceback would not help."""

import errno
import re
import sys
import threading
from types import TracebackType
from typing import Any, cast

from common.base.errors import InputError, is_out_of_memory, iterate_causes

DISK_FULL_FIX = "Free some space, and run the same command again. Completed work is kept."
PERMISSION_FIX = "Change its permissions or, if it is an output, choose another --output_dir or --cache_dir."
FIX_BY_ERRNO = dict.fromkeys([errno.ENOSPC, errno.EDQUOT], DISK_FULL_FIX)
FIX_BY_ERRNO |= dict.fromkeys([errno.EROFS, errno.EACCES, errno.EPERM], PERMISSION_FIX)
# The messages of Gloo and NCCL when a peer process exits.
PEER_EXIT_PATTERN = re.compile("Connection (closed|reset) by peer|Broken pipe|remote process exited")


def format_error(error: BaseException) -> str | None:
    """Return a short message for `error` if the user can fix it, and None if it needs a traceback."""
    outer_message = ""
    for cause in iterate_causes(error):
        if isinstance(cause, OSError) and cause.errno in FIX_BY_ERRNO:
            location = f"{cause.filename}: " if cause.filename else ""
            return f"Error: {location}{cause.strerror}. {FIX_BY_ERRNO[cause.errno]}"
        if isinstance(cause, InputError | OSError):
            return f"Error: {cause}"
        if cause.__cause__ is None and is_out_of_memory(cause):
            return "Error: out of memory. Request more memory, use another --device, or lower patch_size."
        if cause.__cause__ is None and isinstance(cause, RuntimeError) and PEER_EXIT_PATTERN.search(str(cause)):
            return "Error: another rank has stopped. Fix any error that it reported, and run the same command again."
        if isinstance(cause, KeyboardInterrupt):
            return "Interrupted."
        if outer_message.startswith("Failed to instantiate component") and isinstance(cause, TypeError | ValueError):
            return f"Error: the config's {outer_message.split()[4]} cannot be instantiated: {cause}"
        if isinstance(cause, ModuleNotFoundError) and str(cause).startswith("Cannot locate class"):
            return f"Error: a _target_ in the config cannot be imported. {cause}"
        outer_message = str(cause)
    return None


def install_exception_hook() -> None:
    """Print uncaught exceptions with `format_error`, because MONAI's command wraps each in long tracebacks."""
    sys.excepthook = _print_error
    threading.excepthook = lambda failure: _print_error(*cast(Any, failure)[:3])  # For TensorBoard's writer.


def _print_error(error_type: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    if message := format_error(error):
        sys.stdout.flush()
        print(message, file=sys.stderr)
    else:
        sys.__excepthook__(error_type, error, traceback)
