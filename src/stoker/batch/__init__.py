"""Batch jobs: reading input, ordering, running, resuming."""
