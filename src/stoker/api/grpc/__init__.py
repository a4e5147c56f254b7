"""The gRPC front. Only a server that is given a gRPC port imports it."""

import os

# Stoker forks only to run other programs, and gRPC would log a warning each time.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

from stoker.api.grpc.server import Server

__all__ = ["Server"]
