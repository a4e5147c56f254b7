import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.fake_engine import FakeEngine
from tests.support.rollouts import QUICK
from tests.support.server import Stoker
from tests.support.waiting import missing

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE = 60_000


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        missing("The dashboard's tests need chromium on PATH.")
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture(scope="module")
def engine():
    with FakeEngine() as engine:
        yield engine


@pytest.fixture(scope="module")
def server(engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dashboard")
    with Stoker(folder / "home", {**QUICK, "STOKER_LOCKS": str(folder / "locks")}) as server:
        yield server.start(models={"model": {"urls": [engine.url], "max_concurrent": 2}})


@pytest.fixture
def stranger(browser, server):
    """The page before signing in. It may raise no error, break no policy and ask no other host."""
    page, faults = browser.new_page(viewport={"width": 1360, "height": 900}), []
    page.set_default_timeout(PATIENCE)
    page.on("pageerror", faults.append)
    page.on("console", lambda said: "Failed to load" in said.text or faults.append(said.text))
    page.on("request", lambda sent: sent.url.startswith(server.url) or faults.append(sent.url))
    page.goto(f"{server.url}/ui")
    yield page
    page.close()
    assert faults == []


@pytest.fixture
def page(stranger, server):
    stranger.get_by_label("Admin key").fill(server.admin_key)
    stranger.keyboard.press("Enter")
    expect(stranger.get_by_role("heading", name="Models")).to_be_visible()
    return stranger
