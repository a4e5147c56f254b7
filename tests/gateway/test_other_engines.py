"""Servers that speak OpenAI's API in ways that vLLM never does."""

import json

import pytest

from tests.support.gateway import (
    CHAT,
    Scripted,
    chat,
    choices_of,
    model,
    release,
    scripted_stream,
    text_of,
)
from tests.support.waiting import until

USAGE = {"prompt_tokens": 5, "completion_tokens": 3}


def event(*choices, **more):
    """Written without spaces, so that the gateway may pass it on unread."""
    listed = [
        {"index": index, "delta": {"content": text}, "finish_reason": finish}
        for index, (text, finish) in enumerate(choices)
    ]
    return json.dumps({"model": "x", "choices": listed, **more}, separators=(",", ":"))


def hosted(rig, engine, **more):
    return rig.publish(model(engine, releases=[release(kind="urls")], **more))


def tokens(rig):
    return [(row.prompt_tokens, row.completion_tokens) for row in until(rig.usage)]


@pytest.mark.parametrize("kind", ["text/plain", "application/json"])
def test_events_under_another_content_type_are_still_a_stream(rig, kind):
    lines = [f"data: {e}\n\n" for e in (event(("a", None)), event(("b", "stop"), usage=USAGE))]
    with Scripted(*lines, kind=kind) as engine:
        got = hosted(rig, engine).events(chat())
    assert (text_of(got), got[-1], {e["model"] for e in got[:-1]}) == ("ab", "[DONE]", {"m"})
    assert tokens(rig) == [(5, 3)]


def test_usage_is_counted_wherever_in_the_stream_it_comes(rig):
    events = [event(("a", None)), event(("b", None), usage=USAGE), event(("", None))]
    with scripted_stream(*events, event(("", "stop")), "[DONE]") as engine:
        hosted(rig, engine).events(chat())
    assert tokens(rig) == [(5, 3)]


def test_choices_that_share_events_may_finish_at_different_times(rig):
    going = ("a", None)
    events = [event(going, going), event(going, ("b", "stop")), event(("c", "stop")), "[DONE]"]
    with scripted_stream(*events) as engine:
        got = hosted(rig, engine).events(chat(n=2))
    assert (text_of(got, 0), text_of(got, 1), got[-1]) == ("aac", "ab", "[DONE]")
    assert len(engine.seen) == 1


def test_ids_that_stoker_did_not_ask_for_come_back(rig):
    with scripted_stream(event(("a", "stop"), output_token_ids=[7])) as engine:
        assert hosted(rig, engine).events(chat())[0]["output_token_ids"] == [7]


def test_a_reply_whose_usage_cannot_be_read_still_names_the_model_as_called(rig):
    with Scripted({"model": "x", "usage": {"prompt_tokens_details": []}}) as engine:
        assert hosted(rig, engine).post(chat()).json()["model"] == "m"


def test_a_cut_stream_of_an_odd_request_ends_with_an_error_event(rig):
    with scripted_stream(event(("a", None))) as engine:
        got = hosted(rig, engine).events({"model": "m", "messages": 5}, CHAT)
    assert "error" in got[-1]
    assert [choice["finish_reason"] for choice in choices_of(got)] == [None]


def test_an_own_route_takes_lines_of_json(rig):
    lines, kind = b'{"a": 1}\n{"a": 2}\n', {"content-type": "application/x-ndjson"}
    with Scripted({}) as engine:
        hosted(rig, engine, routes=("/bulk",)).http.post("/m/bulk", content=lines, headers=kind)
    assert engine.seen == [("POST /bulk HTTP/1.1", lines)]
