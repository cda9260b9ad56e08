"""Benchmarks of posejax against baseline implementations. Run them with `python -m benchmarks`."""
