"""The shared vocabulary: no network, no database."""
