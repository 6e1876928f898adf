"""Speed and accuracy against baselines and peers. Run `python -m benchmarks --help`."""
