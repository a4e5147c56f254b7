"""/ui: the dashboard's files. They hold no data, so they need no key."""

from functools import cache
from importlib.resources import files
from pathlib import PurePath
from typing import Final

from fastapi import APIRouter, Response
from fastapi.responses import RedirectResponse

from stoker.spec.errors import NotFound

router = APIRouter()

_TYPES: Final = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# The page holds the admin key and shows what models write. Trusted Types with no policy leave no
# way to turn a string into markup.
_HEADERS: Final = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


@cache
def _files() -> dict[str, bytes]:
    """Read once, so that a server goes on with its own page when a newer Stoker is installed."""
    found = files(__name__).joinpath("static").iterdir()
    return {file.name: file.read_bytes() for file in found if PurePath(file.name).suffix in _TYPES}


@router.api_route("/ui", methods=["GET", "HEAD"])
def page() -> Response:
    return asset("index.html")


@router.get("/ui/")
@router.get("/ui/index.html")
def page_with_a_slash() -> Response:
    # Every address is relative, so the page also works behind a proxy that adds a prefix.
    return RedirectResponse("../ui")


@router.get("/ui/{name}")
def asset(name: str) -> Response:
    if name not in _files():
        raise NotFound(f"The dashboard has no file {name[:100]!r}. It begins at /ui.")
    return Response(_files()[name], headers=_HEADERS, media_type=_TYPES[PurePath(name).suffix])
