"""OpenAI's Responses API."""

from stoker.api.responses.create import Create
from stoker.api.responses.stored import install

__all__ = ["Create", "install"]
