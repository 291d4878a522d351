"""The signals that stop a run, and the output streams that they can leave closed."""

import os
import select
import signal
import sys

STDOUT, STDERR = 1, 2


def get_stop_signals() -> list[signal.Signals]:
    """Return SIGINT, SIGTERM and, unless it is ignored as under `nohup`, SIGHUP."""
    signals = [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signals.append(signal.SIGHUP)
    return signals


def discard_closed_output() -> None:
    """Redirect stdout and stderr to the null device if their terminal or pipe is closed, so that writes succeed."""
    if sys.platform == "win32":
        return
    poller = select.poll()
    for descriptor in (STDOUT, STDERR):
        poller.register(descriptor, select.POLLOUT)
    for descriptor, events in poller.poll(0):
        if events & (select.POLLERR | select.POLLHUP):
            with open(os.devnull, "wb") as null_device:
                os.dup2(null_device.fileno(), descriptor)
