"""Measurements of Stoker beside its peers. `python -m benchmarks` runs them all."""
