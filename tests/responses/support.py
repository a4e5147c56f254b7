import uuid

from tests.support.waiting import until

ASK = {"model": "model", "input": "Tell me a story.", "temperature": 0}


def new_key(server, **limits):
    made = server.admin.post("/admin/v1/keys", json={"name": uuid.uuid4().hex, **limits})
    key = made.raise_for_status().json()["key"]
    until(lambda: server.http.get("/v1/files", headers={"x-api-key": key}).status_code == 200)
    return key


def total(engines, count):
    return sum(engine.state()[count] for engine in engines)


def set_all(engines, **knobs):
    for engine in engines:
        engine.set(**knobs)


def ended(client, id):
    def settled():
        response = client.responses.retrieve(id)
        return response.status not in ("queued", "in_progress") and response

    return until(settled)


def text_of(events):
    return "".join(event.delta for event in events if event.type == "response.output_text.delta")
