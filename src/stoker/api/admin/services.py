"""What the admin routes work with."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from stoker.control.logs import Logs
from stoker.control.operations import Operations
from stoker.gateway import Gateway
from stoker.spec.settings import Settings
from stoker.store.database import Database

# PostgreSQL refuses to compare an integer column with anything larger.
LARGEST_ID = 2**31 - 1


@dataclass(frozen=True)
class Services:
    settings: Settings
    database: Database
    operations: Operations
    logs: Logs
    gateway: Gateway


async def _services(request: Request) -> Services:
    services: Services = request.app.state.admin
    return services


Using = Annotated[Services, Depends(_services)]
