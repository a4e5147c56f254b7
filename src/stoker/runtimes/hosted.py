"""Engines that someone else runs. Each address is one replica, and needs no process."""

from stoker.engines.launch import endpoints
from stoker.runtimes.base import Order, Seen

STOPPED = Seen("exited", detail="The address is no longer used")
NO_ADAPTERS = "Stoker loads no adapters into an engine that someone else runs."


def running(order: Order) -> Seen:
    urls = order.release.recipe.urls or ()
    return Seen("running", endpoints(order.release)[urls.index(order.url) if order.url else 0])
