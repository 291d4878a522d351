"""How a training run splits its cases, and whether it installs its weights."""

from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from common.data.cache import CachedDataset
from common.datasets.case import Split
from common.runtime.serialization import Weights
from common.settings import TrainingSettings
from common.training.run_directory import RunDirectory

# The policies that integrations supply, by the value of `split`.
POLICIES = {"studies": "semiseg.label.rounds:StudiesPolicy"}


class SplitPolicy:
    """The default policy, which splits a dataset directory and always installs."""

    def get_defaults(self, bundle_root: Path) -> dict[str, Any]:
        """Return default settings for a run of the bundle at `bundle_root`."""
        return {}

    def split_cases(self, settings: TrainingSettings, dataset: CachedDataset) -> Split | None:
        """Return the split for `settings`, reading cases through `dataset`, or None for the standard split."""
        return None

    def should_install(
        self, run_directory: RunDirectory, compute_dice: Callable[[Weights], float], settings: TrainingSettings
    ) -> bool:
        """Return whether to install the model in `run_directory`. `compute_dice` validates a set of weights."""
        return True


def load_split_policy(split: object) -> SplitPolicy:
    """Return the policy for this value of the setting `split`."""
    return resolve_name(POLICIES[split])() if isinstance(split, str) and split in POLICIES else SplitPolicy()
