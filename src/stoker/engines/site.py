"""Where one engine process is to run, and how to start it there."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from stoker.spec.hardware import Hardware, Slot
from stoker.spec.table import Endpoint


@dataclass(frozen=True)
class Assets:
    """Where a release's files lie on this node."""

    environment: Path | None = None
    weights: Path | None = None


@dataclass(frozen=True)
class Span:
    """This node's place in a replica that spans several."""

    rank: int
    nodes: int
    master_address: str
    master_port: int


@dataclass(frozen=True)
class Site:
    assets: Assets
    hardware: Hardware
    slot: Slot
    # This replica's own folder: it exists, has mode 0700 and is removed with the replica.
    folder: Path
    token: str
    # A free TCP port, for an engine that does not take `socket`.
    port: int
    # Where a vLLM that only this machine calls listens. Nothing may lie there yet.
    socket: Path | None = None
    # This node's address, if other nodes call the replica.
    host: str | None = None
    # The network interface that holds `host`.
    interface: str | None = None
    span: Span | None = None
    media_domains: tuple[str, ...] = ()
    environ: Mapping[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)


@dataclass(frozen=True)
class Launch:
    argv: tuple[str, ...] = field(repr=False)
    # The whole environment, with `${VAR}` resolved. It holds secrets, so it is never stored.
    env: dict[str, str] = field(repr=False)
    cwd: Path
    # None on a rank that serves no HTTP. Only vLLM checks a token, so any other engine listens on
    # loopback whatever the site's `host`, and its endpoint has none.
    endpoint: Endpoint | None
