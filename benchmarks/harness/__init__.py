"""What the benchmarks share: peers, processes, load, an instant engine and result files."""
