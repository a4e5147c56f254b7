"""The one inference path."""

from stoker.gateway.core import Gateway

__all__ = ["Gateway"]
