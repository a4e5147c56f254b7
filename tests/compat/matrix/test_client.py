"""The published fair-matrix client, unmodified."""

import base64
import json

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from stoker.api.grpc.messages import SERVICE
from tests.support import old_clients
from tests.support.fake_engine import FakeVllm, fake_weights
from tests.support.real import CHAT
from tests.support.rpc import Rpc

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
PROMPT = "The capital of France is"
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": CITY}}

SCRIPT = """
import asyncio, base64
from matrix.app_server.llm import openai_pb2
from matrix.client.query_llm import batch_requests, make_request

def through(url):
    common = {"app_name": given["app"], "temperature": 0, "max_tokens": 8, "max_retries": 1}
    def ask(data, **more):
        return asyncio.run(make_request(url, given["model"], data, **common | more))["response"]
    chat, text = {"messages": given["question"]}, {"prompt": given["prompt"]}
    tools = {"tools": [given["tool"]], "tool_choice": "required", "max_tokens": 60}
    return {
        "chat": ask(chat, logprobs=True, multiplexed_model_id="user-1"),
        "text": ask(text, logprobs=True, prompt_logprobs=1),
        "pair": ask(chat, n=2, temperature=0.7, seed=42),
        "tools": ask(chat, **tools),
        "error": ask(text, max_tokens=10**6),
        "batch": batch_requests(
            url, given["model"], [chat, text], text_response_only=True, **common
        ),
    }

report({
    "http": through(f"{given['url']}/{given['app']}/v1"),
    "grpc": through(given["grpc"]),
    "descriptor": base64.b64encode(openai_pb2.DESCRIPTOR.serialized_pb).decode(),
})
"""


def run_client(server, app):
    given = {"question": QUESTION, "prompt": PROMPT, "tool": TOOL, "model": CHAT}
    return old_clients.run(SCRIPT, server.url, app=app, grpc=server.grpc_address, **given)


def expected_of(server, app):
    limits = {"model": app, "max_tokens": 8, "temperature": 0}
    chat = server.openai().chat.completions.create(messages=QUESTION, **limits)
    text = server.openai().completions.create(prompt=PROMPT, **limits)
    return (chat.choices[0].message.content, chat.usage), (text.choices[0].text, text.usage)


def check(results, chat, text):
    for front in (results["http"], results["grpc"]):
        for reply, (said, usage) in ((front["chat"], chat), (front["text"], text)):
            assert reply.get("text") == [said], reply
            assert reply["usage"] == usage.model_dump(include=set(reply["usage"]))
            assert len(reply["logprobs"][0]) == usage.completion_tokens
        scores = front["text"]["prompt_logprobs"][0]
        assert (scores[0], len(scores)) == (None, text[1].prompt_tokens)
        assert len(front["pair"]["text"]) == 2
        assert front["tools"]["tool_calls"][0][0]["name"] == "weather", front["tools"]
        assert front["batch"] == [chat[0], text[0]]
    assert "400" in results["http"]["error"]["error"]
    assert "INVALID_ARGUMENT" in results["grpc"]["error"]["error"]
    assert numbers(results["grpc"]) == pytest.approx(numbers(results["http"]), abs=1e-2)


def numbers(front):
    tokens = front["chat"]["logprobs"][0] + front["text"]["logprobs"][0]
    prompt = [each[key] for each in front["text"]["prompt_logprobs"][0][1:] for key in sorted(each)]
    return [token["logprob"] for token in tokens + prompt]


def wire(file):
    def fields(message):
        own = {(f.number, f.name, f.type, f.label, f.type_name) for f in message.field}
        return own, {inner.name: fields(inner) for inner in message.nested_type}

    methods = {
        (file.package, service.name, each.name, each.input_type, each.output_type)
        for service in file.service
        for each in service.method
        if not (each.server_streaming or each.client_streaming)
    }
    return {message.name: fields(message) for message in file.message_type}, methods


def test_an_applied_list_serves_the_client_wire_for_wire(stoker, tmp_path):
    stoker.start("--grpc-port", 0, "--engine", FakeVllm(tmp_path / "vllm"))
    app = {"model_name": str(fake_weights(tmp_path / "weights")), "model_size": "8B"}
    (tmp_path / "apps.json").write_text(json.dumps([app | {"max_model_len": 2048}]))
    applied = stoker.run("apply", "-f", tmp_path / "apps.json")
    assert "8B: create" in applied.stdout
    assert "The preset 8B is carried over without" in applied.stderr

    results = run_client(stoker, "8B")
    check(results, *expected_of(stoker, "8B"))
    theirs = FileDescriptorProto.FromString(base64.b64decode(results["descriptor"]))
    assert wire(FileDescriptorProto.FromString(SERVICE.file.serialized_pb)) == wire(theirs)


@pytest.fixture
def open_to_all(real):
    """matrix's client cannot send a key, and other tests have made some."""
    spec = real.model("chat")["spec"]

    def declare(**more):
        real.admin.put("/admin/v1/models/chat", json=spec | more).raise_for_status()
        body = {"prompt": "A", "max_tokens": 1, "stream": True}
        real.wait(
            lambda: (
                bool(more)
                == ("total_tokens" in real.admin.post("/chat/v1/completions", json=body).text)
            )
        )

    declare(public=True, stream_usage=True)
    yield real
    declare()


def test_one_greedy_prompt_gives_one_answer_through_every_front_of_real_vllm(real, open_to_all):
    chat, text = expected_of(real, "chat")
    check(run_client(real, "chat"), chat, text)

    config = {"max_new_tokens": 8, "temperature": 0, "top_k": 5.0}
    for asked, (said, usage) in ((QUESTION, chat), (PROMPT, text)):
        body = {"text": asked, "config": config, "stream": None}
        reply = real.http.post("/chat", json=body).json()
        assert reply["generated_text"] == said
        assert reply["num_input_tokens"] == usage.prompt_tokens
        assert reply["num_generated_tokens"] == usage.completion_tokens
        assert real.http.post("/chat", json=body | {"stream": True}).text == said

    limits = {"model": "chat", "messages": QUESTION, "max_tokens": 8, "temperature": 0}
    events = list(real.openai().chat.completions.create(stream=True, **limits))
    assert "".join(event.choices[0].delta.content or "" for event in events) == chat[0]
    with Rpc(real.grpc_address) as rpc:
        replies = rpc.call("StreamChatCompletion", **limits)
    assert "".join(c.message.content for reply in replies for c in reply.choices) == chat[0]
    assert replies[-1].usage.total_tokens == events[-1].usage.total_tokens == chat[1].total_tokens
