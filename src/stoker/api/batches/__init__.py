"""OpenAI's Files and Batches APIs."""

from fastapi import FastAPI

from stoker.api.batches import files, jobs


def install(app: FastAPI) -> None:
    app.include_router(files.router, prefix="/v1/files", include_in_schema=False)
    app.include_router(jobs.router, prefix="/v1/batches", include_in_schema=False)
