"""From a dataset directory to cases, splits, statistics and a plan."""
