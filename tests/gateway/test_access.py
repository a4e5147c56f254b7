import base64

import pytest

from stoker.spec.errors import Forbidden, Unauthorized
from stoker.store import keys
from tests.support.gateway import CHAT, chat, model
from tests.support.waiting import until


def status(rig, headers=None, **fields):
    return rig.post(chat(max_tokens=1, **fields), headers=headers).status_code


def test_loopback_needs_no_key_until_a_client_key_has_been_made(gateway, engine):
    rig = gateway(sync_interval=600).publish(model(engine))
    admin = rig.key("admin", admin=True)
    assert status(rig) == status(rig, {"authorization": "Bearer unknown"}) == 200
    client = rig.key("client")
    assert (status(rig), status(rig, client), status(rig, admin)) == (401, 200, 200)
    rig.change(keys.revoke, "client")
    assert (status(rig), status(rig, client)) == (401, 401)
    assert rig.http.get("/v1/models").status_code == 401
    assert rig.http.get("/health").status_code == rig.http.get("/ready").status_code == 200


def test_a_web_page_cannot_use_the_keyless_loopback(rig, engine):
    rig.publish(model(engine), model(engine, name="open", public=True))
    for headers in (
        {"host": "rebound.example"},
        {"host": "localhost.example:8000"},
        {"origin": "https://page.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"sec-fetch-site": "cross-site"},
    ):
        assert (status(rig, headers), status(rig, headers, model="open")) == (403, 200), headers
    for headers in ({"origin": rig.url}, {"host": "LocalHost:1"}, {"host": "[::1]:8000"}):
        assert status(rig, headers) == 200, headers


def test_off_loopback_a_key_is_needed_unless_auth_is_off(gateway, engine):
    # The rig itself listens on loopback whatever this setting says.
    assert status(gateway(host="0.0.0.0").publish(model(engine))) == 401
    rig = gateway(host="0.0.0.0", no_auth=True)
    rig.key("client")
    assert status(rig, {"authorization": "Bearer unknown", "host": "a.example"}) == 200


def test_a_stranger_sees_only_public_models(rig, engine):
    rig.publish(model(engine), model(engine, name="open", public=True)).key("client")
    assert [status(rig, model=name) for name in ("open", "m", "none")] == [200, 401, 401]
    assert [card["id"] for card in rig.http.get("/v1/models").json()["data"]] == ["open"]
    for path in ("/v1/models/m", "/m/v1/models", "/none/v1/models"):
        assert rig.http.get(path).status_code == 401


def test_a_key_is_taken_in_every_form_and_never_reaches_an_engine(rig, engine):
    secret = rig.publish(model(engine)).key("client")["authorization"].split()[1]
    trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    for headers in (
        {"authorization": f"bearer  {secret}"},
        {"x-api-key": secret, "authorization": "Bearer other"},
        {"authorization": "Basic " + base64.b64encode(f"{secret}:".encode()).decode()},
        {"authorization": "Basic " + base64.b64encode(f"me:{secret}".encode()).decode()},
    ):
        reply = rig.post(chat(), headers=headers | {"traceparent": trace, "x-request-id": "mine"})
        assert (reply.status_code, reply.headers["x-request-id"]) == (200, "mine")
    for junk in ("Basic %%%", "Basic a", "Bearer", secret):
        assert status(rig, {"authorization": junk}) == 401
    for request in engine.requests(CHAT):
        assert request["headers"]["traceparent"] == trace
        assert not {"authorization", "x-api-key"} & set(request["headers"])


def test_a_key_reaches_only_its_models(rig, engine):
    rig.publish(model(engine, aliases=("alias",)), model(engine, name="other"))
    headers = rig.key("client", models=["m"])
    assert [status(rig, headers, model=name) for name in ("m", "alias", "other")] == [200, 200, 403]
    assert rig.post(chat(), f"/other{CHAT}", headers=headers).status_code == 403
    listed = rig.http.get("/v1/models", headers=headers).json()["data"]
    assert [card["id"] for card in listed] == ["m", "alias"]


def test_only_an_admin_key_is_an_admin(gateway):
    rig = gateway(no_auth=True)

    def check(headers):
        return rig.gateway.authenticate_admin((k.encode(), v.encode()) for k, v in headers.items())

    assert check(rig.key("root", admin=True)).name == "root"
    with pytest.raises(Forbidden):
        check(rig.key("client"))
    with pytest.raises(Unauthorized):
        check({})


@pytest.mark.parametrize("limit", [{"rpm": 1}, {"tpm": 3}], ids=str)
def test_a_key_past_its_rate_is_told_when_to_come_back(rig, engine, limit):
    headers = rig.publish(model(engine)).key("client", **limit)
    assert status(rig, headers) == 200
    reply = rig.post(chat(), headers=headers)
    assert (reply.status_code, int(reply.headers["retry-after"]) > 0) == (429, True)
    assert next(iter(limit)) in reply.text
    assert status(rig, rig.key("other")) == 200


def test_limits_hold_across_gateways(gateway, engine):
    first = gateway().publish(model(engine))
    few, single = first.key("few", rpm=2), first.key("single", concurrent=1)
    second = gateway()
    assert status(first, few) == status(first, few) == 200
    engine.fault("hang", match="slow")
    with first.open(chat("slow"), headers=single):
        until(lambda: engine.state()["faults"])
        assert status(first, single) == 429
        until(lambda: status(second, single) == 429)
        assert status(second, few) == 429
    until(lambda: status(second, single) == 200)
