"""The training time of a run, summed over its resumptions."""

import time


def _read_clocks() -> dict[str, float]:
    return {"minutes": time.monotonic() / 60, "cpu_minutes": time.process_time() / 60}


class TrainingTimer:
    """Starts when it is created. Loading a checkpoint adds the time until then, so lost steps are not counted."""

    def __init__(self) -> None:
        self._start = _read_clocks()

    def state_dict(self) -> dict[str, float]:
        return {name: now - self._start[name] for name, now in _read_clocks().items()}

    def load_state_dict(self, state_dict: dict[str, float]) -> None:
        self._start = {name: now - state_dict[name] for name, now in _read_clocks().items()}
