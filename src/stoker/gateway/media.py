"""Finds media that an engine would have to fetch, for an engine that takes no list of domains."""

from collections.abc import Iterator
from typing import Any, Final

_URLS: Final = ("image_url", "audio_url", "video_url")


def names_a_place(messages: Any) -> bool:
    """Whether any part gives a URL or a path in place of its data."""
    return not all(str(source).startswith("data:") for source in _sources(messages))


def _sources(messages: Any) -> Iterator[Any]:
    for message in _objects(messages):
        for part in _objects(message.get("content")) + _objects(message.get("output")):
            for source in filter(None, map(part.get, _URLS)):
                yield source.get("url") if isinstance(source, dict) else source
            # Without a format, the engine takes the data for a URL if it looks like one.
            if audio := part.get("input_audio"):
                given = audio if isinstance(audio, dict) else {"data": audio}
                yield "data:" if given.get("format") else given.get("data")


def _objects(found: Any) -> list[dict[str, Any]]:
    return [
        each for each in (found if isinstance(found, list) else [found]) if isinstance(each, dict)
    ]
