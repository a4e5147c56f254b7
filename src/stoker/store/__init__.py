"""The only shared state."""
