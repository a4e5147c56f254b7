"""The cluster as Ray describes it. The plain functions block, so call them in a thread."""

import logging
import socket
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import urlsplit

import ray
from ray._private.state import available_resources_per_node
from ray.exceptions import RayTaskError
from ray.util.placement_group import PlacementGroup

from stoker.spec.errors import BadInput, EngineError, SetupError, StokerError

T = TypeVar("T")

NAMESPACE = "stoker"
Amounts = dict[str, float]


def connect(address: str) -> None:
    if ray.is_initialized():
        return
    if "://" in address:
        raise BadInput(
            f"--ray {address}: give the head's HOST:PORT, or `auto`. Stoker joins the cluster from "
            "one of its nodes, since gateways call the engines directly."
        )
    if address != "auto":
        _require_listening(address)
    try:
        ray.init(address, namespace=NAMESPACE, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        raise SetupError(
            f"Cannot join the Ray cluster at {address}: {str(error).strip()} Run Stoker on one of "
            "its nodes, with the cluster's token and the same versions of Python and Ray."
        ) from error


def _require_listening(address: str) -> None:
    """Ray itself would try a mistyped address for minutes."""
    try:
        place = urlsplit(f"//{address}")
        host, port = place.hostname, place.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise BadInput(f"--ray {address}: give the head's HOST:PORT, or `auto`.")
    try:
        socket.create_connection((host, port), timeout=10).close()
    except OSError as error:
        raise SetupError(
            f"No Ray cluster answers at {address}: {error.strerror or error}. Start one with "
            "`ray start --head`, and give the address that it prints."
        ) from error


def totals() -> dict[str, Amounts]:
    """The resources of each living node, by its id."""
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return {node["NodeID"]: node["Resources"] for node in nodes if node["Alive"]}


def available() -> dict[str, Amounts]:
    free: dict[str, Amounts] = available_resources_per_node()  # type: ignore[no-untyped-call]
    return free


@dataclass(frozen=True)
class Reservation:
    """A placement group. `nodes` has one id for each bundle, or none until it is placed."""

    name: str
    bundles: list[Amounts]
    nodes: list[str]

    @classmethod
    def of(cls, row: dict[str, Any]) -> "Reservation":
        ranks = sorted(row["bundles"])
        nodes = [row["bundles_to_node_id"][rank] for rank in ranks]
        return cls(
            row["name"], [row["bundles"][rank] for rank in ranks], nodes if all(nodes) else []
        )


def reservation(group: PlacementGroup) -> Reservation:
    return Reservation.of(ray.util.placement_group_table(group))


def reservations(prefix: str) -> list[Reservation]:
    rows = ray.util.placement_group_table().values()
    live = (row for row in rows if row["state"] != "REMOVED")
    return [Reservation.of(row) for row in live if row["name"].startswith(prefix)]


def remove(name: str) -> None:
    ray.util.remove_placement_group(ray.util.get_placement_group(name))


async def answer(call: Awaitable[T]) -> T:
    """What an actor returned, or the error that it raised, without Ray's wrapping."""
    try:
        return await call
    except RayTaskError as error:
        if isinstance(error.cause, StokerError):
            raise error.cause from None
        raise EngineError(f"A node failed: {error.cause!r}") from error


def why_dead(error: Exception) -> str:
    """The telling line of Ray's long account of an actor's death."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    reason = lines[-1][:300] if lines else type(error).__name__
    if "No module named 'stoker" in str(error):
        return "Stoker is not installed on the node. Install it beside Ray on every node."
    return reason
