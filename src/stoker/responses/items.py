"""The items of a conversation: as clients send them, as engines take them, and as they list."""

from typing import Any, Final

from xxhash import xxh3_128_hexdigest as digest

from stoker.spec.errors import BadInput
from stoker.store.responses import Document

_ID_PREFIXES: Final = {
    "message": "msg",
    "function_call": "fc",
    "function_call_output": "fco",
    "reasoning": "rs",
}


def items_of(given: Any) -> list[Document]:
    """Text becomes a list too, so that each turn begins with the last one's bytes and replica."""
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list) or not all(isinstance(item, dict) for item in given):
        raise BadInput("`input` must be text, or a list of objects.", param="input")
    return given


def as_input(item: Document) -> Document:
    """An answer as a plain message. Not every engine takes back the form in which it gave it."""
    parts = item.get("content")
    if item.get("type") != "message" or not isinstance(parts, list):
        return item
    texts = (part.get("text") or part.get("refusal") or "" for part in parts)
    return {"role": "assistant", "content": "".join(texts)}


def listed(turns: list[tuple[str, list[Document], list[Document]]]) -> list[Document]:
    """All that the last turn's model read, each item in full form and with an id of its own."""
    found: dict[str, Document] = {}
    for turn, (response, inputs, outputs) in enumerate(turns, 1):
        for place, item in enumerate(inputs + outputs if turn < len(turns) else inputs):
            kind, id = str(item.get("type") or "message"), item.get("id")
            if not (id and isinstance(id, str)) or id in found:
                id = f"{_ID_PREFIXES.get(kind, 'item')}_{digest(f'{response} {place}'.encode())}"
            found[id] = {"status": "completed", **item, "id": id, "type": kind}
            if isinstance(text := item.get("content"), str):
                said = {"type": "output_text", "annotations": []}
                part = said if item.get("role") == "assistant" else {"type": "input_text"}
                found[id]["content"] = [{**part, "text": text}]
    return list(found.values())


def page(items: list[Document], after: str | None, limit: int) -> tuple[list[Document], bool]:
    start = 0
    if after:
        places = {item["id"]: place for place, item in enumerate(items)}
        if after not in places:
            raise BadInput(f"`after` names {after[:100]!r}, which does not exist.", param="after")
        start = places[after] + 1
    return items[start : start + limit], start + limit < len(items)
