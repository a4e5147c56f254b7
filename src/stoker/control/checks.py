"""A spec's own `checks`: prompts whose answers must match before a release takes traffic."""

import asyncio
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from stoker.gateway.calls import Answer, Call, Inference
from stoker.spec.errors import EngineError
from stoker.spec.model import Check

_MAX_TOKENS = 256
_PATIENCE = 300.0
_QUOTED = 200


async def failed_check(
    gateway: Inference, model: str, replica: str, checks: Sequence[Check]
) -> str | None:
    """Why the first check that fails did. Raises StokerError if the replica gave no answer."""
    for number, check in enumerate(checks, 1):
        place = f"Check {number} ({check.prompt[:_QUOTED]!r})"
        try:
            async with asyncio.timeout(_PATIENCE):
                answer = await _ask(gateway, model, replica, check.prompt)
        except TimeoutError:
            raise EngineError(f"{place} had no answer after {_PATIENCE:g} s.") from None
        text = _text(answer)
        if text is None:
            said = answer.body[:_QUOTED].decode(errors="replace")
            return f"{place} got status {answer.status} and no text: {said}"
        if not re.search(check.matches, text):
            return (
                f"{place} failed: the answer {text[:_QUOTED]!r} has no match of {check.matches!r}."
            )
    return None


async def _ask(gateway: Inference, model: str, replica: str, prompt: str) -> Answer:
    async def post(route: str, **fields: object) -> Answer:
        body = {"model": model, "temperature": 0, **fields}
        call = Call(route, msgspec.json.encode(body), model=model, replica=replica, internal=True)
        return await gateway.fetch(call)

    messages = [{"role": "user", "content": prompt}]
    answer = await post("/v1/chat/completions", messages=messages, max_tokens=_MAX_TOKENS)
    if answer.status == 400:
        # The context may be shorter than that many tokens, and then it bounds the answer itself.
        answer = await post("/v1/chat/completions", messages=messages)
    if answer.status in (400, 404):
        # A base model has no chat template.
        answer = await post("/v1/completions", prompt=prompt, max_tokens=64)
    return answer


def _text(answer: Answer) -> str | None:
    try:
        choice: Any = msgspec.json.decode(answer.body)["choices"][0]
        if "message" not in choice:
            return str(choice["text"])
        # A reasoning model may spend all its tokens before the answer proper.
        return str(choice["message"].get("content") or choice["message"].get("reasoning") or "")
    except (msgspec.DecodeError, LookupError, TypeError, AttributeError):
        return None
