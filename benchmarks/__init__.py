"""Benchmarks. Run them from the repository's root, as in `python -m benchmarks.training`."""
