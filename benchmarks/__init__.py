"""Speed, as ratios to a baseline in the same run. Run one with `python -m benchmarks.<name>`."""
