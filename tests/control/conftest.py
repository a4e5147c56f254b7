import pytest

from tests.support.models import Model
from tests.support.server import Stoker

IMPATIENT = {
    "STOKER_STUCK_TIMEOUT": "3",
    "STOKER_PROBE_INTERVAL": "1",
    "STOKER_SYNC_INTERVAL": "0.1",
}


@pytest.fixture(scope="package")
def impatient_server(tmp_path_factory):
    with Stoker(tmp_path_factory.mktemp("control") / "home", env=IMPATIENT) as server:
        yield server.start()


@pytest.fixture
def named(impatient_server, tmp_path):
    """Gives models on a shared server that is quick to call an engine stuck."""
    made = []

    def model(name):
        made.append(Model(impatient_server, name, tmp_path / f"engines-{len(made)}"))
        return made[-1]

    yield model
    for each in made:
        each.delete()
    for each in made:
        impatient_server.wait(lambda each=each: each.view is None)
        assert each.engines == []
    assert "Traceback" not in impatient_server.output
