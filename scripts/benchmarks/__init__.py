"""Benchmarks that produce the figures in the docs. `scripts/benchmark NAME` runs NAME.py."""
