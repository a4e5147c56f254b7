"""scale-llm-engine, unmodified, on real vLLM."""

import json

from tests.compat.llm_engine.support import ok
from tests.support import old_clients
from tests.support.real import CHAT, ENGINE
from tests.support.waiting import until

PROMPT = "The capital of France is"

COMPLETING = """
import asyncio, pathlib
from llmengine import Completion, File, FineTune, Model
from llmengine.errors import NotFoundError, ServerError

ask = dict(model="chat", prompt=given["prompt"], max_new_tokens=8, temperature=0)

async def streamed():
    return [event.output.dict() async for event in await Completion.acreate(**ask, stream=True)]

def error_of(call, kind):
    try:
        call()
    except kind as error:
        return str(error)

pathlib.Path("data.csv").write_text("a,b")
file = File.upload(open("data.csv", "rb")).id
report({
    "whole": Completion.create(**ask, return_token_log_probs=True).output.dict(),
    "stream": [
        event.output.dict()
        for event in Completion.create(**ask, stream=True, return_token_log_probs=True)
    ],
    "async": asyncio.run(streamed()),
    "guided": Completion.create(**ask, guided_regex="[0-9]{3}").output.text,
    "names": [endpoint.name for endpoint in Model.list().model_endpoints],
    "missing": error_of(lambda: Model.get("absent"), NotFoundError),
    "training": error_of(FineTune.list, ServerError),
    "file": [
        File.get(file).filename,
        file in [each.id for each in File.list().files],
        File.download(file).content,
        File.delete(file).deleted,
    ],
})
"""

BATCHING = """
import time
from llmengine import Completion
from llmengine.data_types import (
    CreateBatchCompletionsV1ModelConfig,
    CreateBatchCompletionsV1RequestContent,
    FilteredChatCompletionV2Request,
    FilteredCompletionV2Request,
)

greedy = dict(max_tokens=8, temperature=0)
messages = [{"role": "user", "content": given["prompt"]}]
contents = {
    "v1": CreateBatchCompletionsV1RequestContent(
        prompts=[given["prompt"]], max_new_tokens=8, temperature=0
    ),
    "text": [FilteredCompletionV2Request(prompt=given["prompt"], **greedy)],
    "chat": [FilteredChatCompletionV2Request(messages=messages, **greedy)],
}
jobs = [
    Completion.batch_create(
        output_data_path=f"{given['root']}/{name}.json",
        model_config=CreateBatchCompletionsV1ModelConfig(model=given["model"]),
        content=content,
        use_v2=name != "v1",
    ).job_id
    for name, content in contents.items()
]
for job in jobs:
    while Completion.get_batch_completion(job)["job"]["status"] in ("queued", "running"):
        time.sleep(0.2)
report([Completion.cancel_batch_completion(job) for job in jobs])
"""

DEPLOYING = """
import time
from llmengine import Completion, Model

def settled():
    while (found := Model.get("scale")).status not in ("READY", "UPDATE_FAILED"):
        time.sleep(0.5)
    return found.dict()

Model.create(
    "scale", given["model"], given["engine"], min_workers=1, labels={"team": "a"},
    max_model_len=256, enforce_eager=True, dtype="float32",
)
made = settled()
output = Completion.create("scale", given["prompt"], max_new_tokens=8, temperature=0).output
Model.update("scale", per_worker=5)
report([made, output.text, settled(), Model.delete("scale").deleted])
"""


def run(real, script, **given):
    return old_clients.run(script, real.url, real.admin_key, timeout=800, prompt=PROMPT, **given)


def native(real, route="/v1/completions", **body):
    body = {"model": "chat", "max_tokens": 8, "temperature": 0, **(body or {"prompt": PROMPT})}
    return ok(real.admin.post(route, json=body))


def test_completions_and_files(real):
    expected, got = native(real), run(real, COMPLETING)
    text, counts = expected["choices"][0]["text"], (expected["usage"]["prompt_tokens"], 8)
    assert got["whole"]["text"] == "".join(t["token"] for t in got["whole"]["tokens"]) == text
    for outputs in ([got["whole"]], got["stream"], got["async"]):
        assert "".join(output["text"] for output in outputs) == text
        assert (outputs[-1]["num_prompt_tokens"], outputs[-1]["num_completion_tokens"]) == counts
    assert "".join(output["token"]["token"] for output in got["stream"]) == text
    assert got["guided"].isdecimal() and len(got["guided"]) == 3
    assert "chat" in got["names"] and "absent" in got["missing"]
    assert "501" in got["training"] and "does not train" in got["training"]
    assert got["file"] == ["data.csv", True, "a,b", True]


def test_batch_completions_run_on_the_model_that_has_their_weights(real):
    root = real.home.parent
    assert run(real, BATCHING, root=root, model=CHAT) == [{"success": False}] * 3
    v1, text, chat = (
        json.loads((root / f"{n}.json").read_text())[0] for n in ("v1", "text", "chat")
    )
    assert v1["text"] == text["choices"][0]["text"] == native(real)["choices"][0]["text"]
    expected = native(real, "/v1/chat/completions", messages=[{"role": "user", "content": PROMPT}])
    assert chat["choices"][0]["message"] == expected["choices"][0]["message"]
    assert chat["model"] == CHAT


def test_an_endpoint_is_created_used_updated_and_deleted(real):
    made, text, updated, deleted = run(real, DEPLOYING, model=CHAT, engine=ENGINE)
    until(lambda: real.model("scale") is None)
    assert (made["status"], made["model_name"]) == ("READY", CHAT)
    assert made["inference_framework_tag"] == ENGINE
    assert text == native(real)["choices"][0]["text"]
    assert updated["spec"]["deployment_state"]["per_worker"] == 5
    assert updated["spec"]["labels"] == {"team": "a"} and deleted
