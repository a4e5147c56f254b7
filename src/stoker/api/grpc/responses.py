"""From an OpenAI reply, or one event of a stream, to the fields of a response message.

A message's constructor skips a None. What the messages have no field for is left out.
"""

from collections.abc import Callable
from typing import Any, Final

Fields = dict[str, Any]

_USAGE: Final = ("prompt_tokens", "completion_tokens", "total_tokens")
_TOKEN: Final = ("token", "logprob", "bytes")


def chat(reply: Fields) -> Fields:
    return _response(reply, _chat_choice)


def completion(reply: Fields) -> Fields:
    return _response(reply, _text_choice)


def _only(source: Fields, *names: str) -> Fields:
    return {name: source.get(name) for name in names}


def _response(reply: Fields, rest_of: Callable[[Fields], Fields]) -> Fields:
    usage = reply.get("usage")
    return _only(reply, "id", "object", "created", "model") | {
        "choices": [_choice(choice) | rest_of(choice) for choice in reply.get("choices") or ()],
        "usage": _only(usage, *_USAGE) if usage else None,
    }


def _choice(choice: Fields) -> Fields:
    stop = choice.get("stop_reason")
    return _only(choice, "index", "finish_reason") | {
        "stop_reason": None if stop is None else str(stop)
    }


def _chat_choice(choice: Fields) -> Fields:
    said = choice.get("message") or choice.get("delta") or {}
    message = _only(said, "role", "content", "refusal", "reasoning_content")
    message["tool_calls"] = [
        _only(call, "id", "type")
        | {"function": _only(call.get("function") or {}, "name", "arguments")}
        for call in said.get("tool_calls") or ()
    ]
    tokens = [
        _only(token, *_TOKEN)
        | {"top_logprobs": [_only(top, *_TOKEN) for top in token.get("top_logprobs") or ()]}
        for token in (choice.get("logprobs") or {}).get("content") or ()
    ]
    return {"message": message, "logprobs": {"content": tokens} if tokens else None}


def _text_choice(choice: Fields) -> Fields:
    logprobs = choice.get("logprobs")
    return {
        "text": choice.get("text"),
        "logprobs": _only(logprobs, "text_offset", "token_logprobs", "tokens")
        if logprobs
        else None,
        "prompt_logprobs": [
            {"token_map": _by_id(tokens or {})} for tokens in choice.get("prompt_logprobs") or ()
        ],
    }


def _by_id(tokens: Fields) -> dict[int, Fields]:
    return {
        int(key): _only(info, "logprob", "rank", "decoded_token") for key, info in tokens.items()
    }
