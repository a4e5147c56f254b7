import json
import sys
from pathlib import Path

from tests.support.waiting import until

COMMAND = [sys.executable, str(Path(__file__).with_name("bundle_server.py")), "5005"]
SCALE = {"min_workers": 1, "max_workers": 1, "per_worker": 2}
GREEDY = {"max_new_tokens": 6, "temperature": 0}


def ok(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()


def refused(reply, status):
    assert reply.status_code == status, reply.text
    return reply.json()["detail"]


def events(reply):
    assert reply.status_code == 200, reply.text
    return [json.loads(event.removeprefix("data: ")) for event in reply.text.split("\n\n") if event]


def client_key(server, name, **grant):
    key = server.admin.post("/admin/v1/keys", json={"name": name, **grant}).json()["key"]
    return {"Authorization": f"Bearer {key}"}


def bundle_body(name="echo", **flavor):
    flavor = {
        "flavor": "streaming_enhanced_runnable_image",
        "repository": "team/echo",
        "tag": "1",
        "protocol": "http",
        "command": COMMAND,
        "streaming_command": COMMAND,
        "predict_route": "/guess",
        "streaming_predict_route": "/flow",
        "env": None,
        **flavor,
    }
    return {"name": name, "schema_location": "s3://unused", "flavor": flavor}


def new_bundle(server, name="echo", **flavor):
    reply = server.admin.post("/v2/model-bundles", json=bundle_body(name, **flavor))
    return ok(reply)["model_bundle_id"]


def new_endpoint(server, name, kind, bundle, **more):
    body = {"name": name, "endpoint_type": kind, "model_bundle_id": bundle, **SCALE, **more}
    ok(server.admin.post("/v1/model-endpoints", json=body))
    (found,) = ok(server.admin.get("/v1/model-endpoints", params={"name": name}))["model_endpoints"]
    return found["id"]


def reaches(look, *statuses):
    """What `look` gives, once its status is one of these."""
    return until(lambda: (found := look())["status"] in statuses and found, 90, look)


def settled(server, path):
    return reaches(lambda: ok(server.admin.get(path)), "READY", "UPDATE_FAILED")


def task(server, kind, endpoint, headers=None, **body):
    params = {"model_endpoint_id": endpoint}
    return server.admin.post(f"/v1/{kind}-tasks", params=params, json=body, headers=headers)


def task_in(server, id, *statuses):
    return reaches(lambda: ok(server.admin.get(f"/v1/async-tasks/{id}")), *statuses)


def new_job(server, output, content=None, model="model", **more):
    body = {"output_data_path": str(output), "content": content, "model_config": {"model": model}}
    return server.admin.post("/v2/batch-completions", json=body | more)


def job_in(server, id, *statuses):
    wanted = statuses or ("completed", "failed", "cancelled")
    return reaches(lambda: ok(server.admin.get(f"/v2/batch-completions/{id}"))["job"], *wanted)
