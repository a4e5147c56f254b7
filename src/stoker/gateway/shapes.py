"""The fields of an event that counting and resuming rely on, with the type that each must have."""

from typing import Any

from msgspec import Struct, convert


class _Call(Struct):
    index: int | None = None
    function: dict[str, Any] | None = None


class _Delta(Struct):
    type: str | None = None
    content: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(Struct):
    index: int = 0
    text: str | None = None
    delta: _Delta | None = None
    logprobs: dict[str, Any] | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None


class _Item(Struct):
    id: str | None = None
    item_id: str | None = None
    call_id: str | None = None
    type: str | None = None
    name: str | None = None


class _Event(Struct):
    choices: list[_Choice] | None = None
    prompt_token_ids: list[int] | None = None
    type: str | None = None
    index: int | None = None
    output_index: int | None = None
    content_index: int | None = None
    summary_index: int | None = None
    annotation_index: int | None = None
    delta: str | _Delta | None = None
    response: _Item | None = None
    item: _Item | None = None
    content_block: _Item | None = None


def check_shape(event: object) -> None:
    """Raises msgspec's ValidationError if a field has another type."""
    convert(event, _Event)
