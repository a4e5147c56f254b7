"""llm-on-ray's health route."""

from fastapi import APIRouter

router = APIRouter()


@router.get("/v1/health_check")
async def health_check() -> bool:
    return True
