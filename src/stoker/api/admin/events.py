"""The route for what has happened."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel

from stoker.api.admin.services import LARGEST_ID, Using
from stoker.spec.views import EventView

router = APIRouter(tags=["events"])


class Events(BaseModel):
    events: list[EventView]


@router.get("/events")
def list_events(
    using: Using,
    model: str | None = None,
    after: Annotated[int | None, Query(ge=0, le=LARGEST_ID, description="An event's id")] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Events:
    """The latest events, or those after one; oldest first."""
    return Events(events=using.operations.events(model=model, after=after, limit=limit))
