"""/metrics, in Prometheus's text format."""

import asyncio
import importlib

from fastapi import APIRouter, Request, Response

from stoker.api.admin.services import Using

router = APIRouter()


@router.get("/metrics")
async def read_metrics(request: Request, using: Using, engines: bool = True) -> Response:
    key = using.gateway.authenticate(request.scope["headers"])
    # prometheus_client would cost every start its import, and the event loop a pause.
    await asyncio.to_thread(importlib.import_module, "stoker.api.metrics.scrape")
    from stoker.api.metrics.scrape import CONTENT_TYPE, scrape

    return Response(await scrape(using.gateway, key, engines=engines), media_type=CONTENT_TYPE)
