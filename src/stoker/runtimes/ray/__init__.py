"""Replicas on a Ray cluster. Ray places and owns the processes; no token passes through it."""

import os

# Ray reads these as it is imported. Stoker sends no telemetry, handles SIGTERM itself, and is
# installed on every node, so `uv run` must not ship its working folder there.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")

from stoker.runtimes.ray.runtime import RayRuntime

__all__ = ["RayRuntime"]
