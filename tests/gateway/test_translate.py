import json
import re

import pytest

from tests.support.gateway import (
    CHAT,
    COMPLETIONS,
    RESPONSES,
    Scripted,
    chat,
    choices_of,
    model,
    release,
    scripted_stream,
    text_of,
)

OLD_VLLM = {"lacks_fields": ["structured_outputs"], "extra_fields": ["guided_regex"]}
SPELLINGS = [{"guided_regex": "Sean.*"}, {"structured_outputs": {"regex": "Sean.*"}}]


def answer(reply):
    return reply.json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize("knobs", [{}, OLD_VLLM], ids=["new", "old"])
@pytest.mark.parametrize("asked", [True, False], ids=["probed", "unprobed"])
def test_a_constraint_holds_in_either_spelling_on_any_vllm(rig, engine, knobs, asked):
    engine.set(**knobs)
    rig.publish(model(engine, releases=[release(engine if asked else None)]))
    for fields in SPELLINGS:
        assert re.match("Sean", answer(rig.post(chat(**fields))))
    assert not answer(rig.post(chat(guided_regex=None))).startswith("Sean")


def test_a_constraint_that_cannot_be_honoured_is_refused(rig, engine):
    engine.set(lacks_fields=["structured_outputs"])
    rig.publish(model(engine), model(engine, name="hosted", releases=[release(kind="urls")]))
    for body in (
        *(chat(**fields) for fields in SPELLINGS),
        chat(model="hosted", **SPELLINGS[0]),
        chat(guided_regex="a", structured_outputs={"regex": "b"}),
    ):
        reply = rig.post(body)
        assert (reply.status_code, "regex" in reply.json()["error"]["param"]) == (400, True)
    assert not engine.requests(CHAT)


def test_responses_take_max_tokens_and_guided_fields(rig, engine):
    rig.publish(model(engine))
    assert rig.post({"input": "Hi", "max_tokens": 3}, RESPONSES).json()["max_output_tokens"] == 3
    reply = rig.post({"input": "Hi", **SPELLINGS[0]}, RESPONSES).json()
    assert reply["output"][0]["content"][0]["text"].startswith("Sean")


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_has_both_names_in_both_directions(rig, engine, name):
    engine.set(reasoning_tokens=12, reasoning_field=name)
    body = chat()
    body["messages"] += [{"role": "assistant", "content": "A", name: "Hm"}, *body["messages"]]
    message = rig.publish(model(engine)).post(body).json()["choices"][0]["message"]
    deltas = [choice["delta"] for choice in choices_of(rig.events(body))]
    sent = engine.requests(CHAT)[0]["body"]["messages"][1]
    for either in ("reasoning", "reasoning_content"):
        assert "".join(delta.get(either, "") for delta in deltas) == message[either] != ""
        assert sent[either] == "Hm"


def on_transformers(rig, engine):
    return rig.publish(model(engine, releases=[release(kind="transformers")]))


def test_the_fallback_refuses_what_it_would_ignore(rig):
    with Scripted({"choices": []}) as engine:
        on_transformers(rig, engine)
        for route, fields in [
            (CHAT, {"n": 2}),
            (CHAT, {"logprobs": True}),
            (CHAT, {"response_format": {"type": "json_object"}}),
            (CHAT, {"guided_regex": "a"}),
            (CHAT, {"presence_penalty": 1}),
            (CHAT, {"tool_choice": "required"}),
            (CHAT, {"temperature": "hot"}),
            (CHAT, {"generation_config": "{}"}),
            (COMPLETIONS, {"logprobs": 0}),
            (COMPLETIONS, {"prompt": [1, 2]}),
            (RESPONSES, {"previous_response_id": "resp_1"}),
        ]:
            reply = rig.post(fields, route)
            assert (reply.status_code, reply.json()["error"]["param"]) == (400, *fields)
    assert not engine.seen


def test_the_fallback_is_told_to_sample_and_its_stop_string_is_removed(rig):
    choice = {"index": 0, "message": {"content": "One. Two"}, "finish_reason": "length"}
    usual = {"n": 1, "logprobs": False, "presence_penalty": 0, "user": "u", "tools": None}
    with Scripted({"choices": [choice]}) as engine:
        body = chat(temperature=0.7, top_k=5, max_completion_tokens=9, stop=". T", **usual)
        reply = on_transformers(rig, engine).post(body)
    assert (answer(reply), reply.json()["choices"][0]["finish_reason"]) == ("One", "stop")
    sent = json.loads(engine.seen[0][1])
    generation = json.loads(sent.pop("generation_config"))
    assert (generation["do_sample"], generation["top_k"]) == (True, 5)
    assert sent == chat(model="model", stream=False, temperature=0.7, max_tokens=9, stop=[". T"])


def test_the_fallback_answers_a_list_of_prompts_in_turns(rig):
    answer = {"choices": [{"index": 0, "text": "x"}], "usage": {"prompt_tokens": 2}}
    with Scripted(answer) as engine:
        reply = on_transformers(rig, engine).post({"prompt": ["a", "b"]}, COMPLETIONS).json()
        assert rig.post({"prompt": ["a", "b"], "stream": True}, COMPLETIONS).status_code == 400
    assert [json.loads(body)["prompt"] for _, body in engine.seen] == ["a", "b"]
    assert ([c["index"] for c in reply["choices"]], reply["usage"]) == (
        [0, 1],
        {"prompt_tokens": 4},
    )


@pytest.mark.parametrize("asked", [False, True])
def test_the_fallbacks_streams_end_as_openais_do(rig, asked):
    events = [{"choices": [{"index": 0, "delta": {"content": t}}]} for t in ("a. b", ".", " T")]
    usage = {"prompt_tokens": 1, "completion_tokens": 3}
    last = {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}], "usage": usage}
    with scripted_stream(*events, last) as engine:
        body = chat(stop=[". T"], stream_options={"include_usage": asked})
        got = on_transformers(rig, engine).events(body)
    assert (text_of(got), got[-1]) == ("a. b", "[DONE]")
    assert [e for e in got[:-1] if "usage" in e] == [{"choices": [], "usage": usage}] * asked


@pytest.mark.parametrize("body", [{"detail": "No."}, "No.", {"object": "error", "message": "No."}])
def test_an_engines_error_gets_openais_shape(rig, body):
    with Scripted(body, status=422) as engine:
        reply = on_transformers(rig, engine).post(chat())
    assert (reply.status_code, reply.json()["error"]["message"]) == (422, "No.")
