"""What the routes of files and batches share."""

from typing import Annotated, Any

from fastapi import Depends, Request

from stoker.api.admin.services import Using
from stoker.spec.errors import BadInput
from stoker.spec.keys import Key

_HOUR, _MONTH = 3600, 30 * 86_400


async def _caller(request: Request, services: Using) -> Key | None:
    key = services.gateway.authenticate(request.scope["headers"])
    if b"%00" in request.scope["query_string"]:
        raise BadInput("The query holds a NUL character, which no value may have.")
    return key


Caller = Annotated[Key | None, Depends(_caller)]


def listing(items: list[dict[str, Any]], more: bool) -> dict[str, Any]:
    first, last = (items[0]["id"], items[-1]["id"]) if items else (None, None)
    return {"object": "list", "data": items, "first_id": first, "last_id": last, "has_more": more}


def lifetime(anchor: object, seconds: object, param: str) -> int | None:
    """OpenAI's `{anchor, seconds}`, within its bounds."""
    if anchor is None and seconds is None:
        return None
    digits = str(seconds)
    if anchor != "created_at" or not (digits.isdecimal() and len(digits) < 9):
        raise BadInput(f"`{param}` needs the anchor `created_at`, and whole seconds.", param=param)
    if not _HOUR <= int(digits) <= _MONTH:
        raise BadInput(f"`{param}.seconds` must be between {_HOUR} and {_MONTH}.", param=param)
    return int(digits)
