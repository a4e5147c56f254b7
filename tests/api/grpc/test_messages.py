import json
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.json_format import MessageToDict
from hypothesis import given
from hypothesis import strategies as st

from stoker.api.grpc import messages, requests, responses
from stoker.spec.errors import BadInput

ChatRequest, ChatResponse = messages.classes_of("CreateChatCompletion")
TextRequest, TextResponse = messages.classes_of("CreateCompletion")


def test_the_descriptor_is_the_proto_compiled(tmp_path):
    script = Path(__file__).parents[3] / "scripts" / "descriptor.py"
    subprocess.run([sys.executable, script, tmp_path / "new"], check=True)
    stored = Path(messages.__file__).with_name("openai.binpb")
    assert stored.read_bytes() == (tmp_path / "new").read_bytes(), "python scripts/descriptor.py"


def test_only_temperature_is_sent_when_it_is_zero():
    request = TextRequest(prompt="Hi", temperature=0, seed=0, n=0, top_p=0)
    assert requests.completion(request) == {"prompt": "Hi", "temperature": 0}


@given(st.integers(1, 99_999))
def test_a_short_decimal_arrives_as_it_was_written(number):
    assert requests.completion(TextRequest(top_p=number / 1e5))["top_p"] == number / 1e5


def test_a_conversation_with_tools_becomes_openais():
    schema = {"type": "object", "properties": {"n": {"maximum": 5, "minimum": 0.5}}}
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"n": 1}'}}
    fields = {
        "messages": [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "", "tool_call_id": "c1"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}],
        "tool_choice": "required",
        "logit_bias": {"7": -100},
        "logprobs": True,
        "stop": "\n",
        "temperature": 0.7,
    }
    sent = requests.chat(ChatRequest(**fields))
    assert json.dumps(sent, sort_keys=True) == json.dumps(fields, sort_keys=True)


@pytest.mark.parametrize(
    "fields",
    [{"temperature": float("nan")}, {"tools": [{"function": {"parameters": {"a": float("inf")}}}]}],
)
def test_a_number_that_json_cannot_hold_is_refused(fields):
    with pytest.raises(BadInput):
        requests.chat(ChatRequest(**fields))


def test_a_reply_keeps_what_has_a_field_and_loses_the_rest():
    info = {"logprob": -0.5, "rank": 2, "decoded_token": "a"}
    choice = {"index": 1, "text": "x", "stop_reason": 13, "new": 1}
    choice["prompt_logprobs"] = [None, {"7": info | {"new": 1}}]
    reply = {"choices": [choice], "usage": {"total_tokens": 3, "new": {}}, "new": 1}
    assert MessageToDict(TextResponse(**responses.completion(reply)), False, True) == {
        "choices": [
            {
                "index": "1",
                "text": "x",
                "stop_reason": "13",
                "prompt_logprobs": [{}, {"token_map": {"7": info}}],
            }
        ],
        "usage": {"total_tokens": 3},
    }
