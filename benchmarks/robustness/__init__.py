"""Measurements for docs/results/robustness.md."""
