"""Speed, as ratios to fair baselines in the same run: `python -m benchmarks NAME --json`."""
