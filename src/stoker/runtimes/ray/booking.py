"""A replica's placement group and its actors, both named and detached to outlive a controller."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from stoker.runtimes.ray import cluster
from stoker.runtimes.ray.actors import Rank
from stoker.runtimes.ray.cluster import Amounts, Reservation

log = logging.getLogger(__name__)

_RANK = ray.remote(Rank)
_RETRY_AFTER = 3.0


class Booking:
    def __init__(self, name: str) -> None:
        self.actors: list[Any] = []
        # None until the group is known to be placed.
        self.reservation: Reservation | None = None
        self._name = name
        self._group: PlacementGroup | None = None

    def find(self, reservation: Reservation) -> bool:
        """Take over what another controller booked. False if an actor has died since."""
        self._group = ray.util.get_placement_group(self._name)
        self.reservation = reservation
        for rank in range(len(reservation.bundles)):
            with suppress(ValueError):
                self.actors.append(ray.get_actor(f"{self._name}/{rank}"))
        return len(self.actors) == len(reservation.bundles)

    def request(self, bundles: list[Amounts]) -> Any:
        """Ask for these in place of any earlier ones. The result is ready once they are had."""
        if self._group:
            ray.util.remove_placement_group(self._group)
        self.reservation = None
        strategy = "STRICT_SPREAD" if len(bundles) > 1 else "PACK"
        self._group = ray.util.placement_group(bundles, strategy, self._name, "detached")
        return self._group.ready()

    async def locate(self) -> None:
        if (group := self._group) and not self.reservation:
            found = await asyncio.to_thread(cluster.reservation, group)
            if found.nodes and group is self._group:
                self.reservation = found

    def create_actors(self, replica: str) -> None:
        assert self._group
        for rank, bundle in enumerate(self._group.bundle_specs):
            actor = _RANK.options(
                name=f"{self._name}/{rank}",
                lifetime="detached",
                num_cpus=bundle.get("CPU", 0),
                num_gpus=bundle.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, rank),
            )
            self.actors.append(actor.remote(f"{replica}.{rank}"))

    async def release(self) -> None:
        """Removing a group also ends its actors."""
        while self._group:
            try:
                await asyncio.to_thread(ray.util.remove_placement_group, self._group)
            except RayError as error:
                log.warning("Cannot yet give back the nodes of %s: %s", self._name, error)
                await asyncio.sleep(_RETRY_AFTER)
            else:
                self._group = self.reservation = None
