import pytest

from stoker.runtimes import hardware
from stoker.runtimes.local import LocalRuntime
from stoker.spec.settings import Settings
from tests.support.trees import Driver


@pytest.fixture
def local(tmp_path, monkeypatch):
    """Opens runtimes on one machine: the real one, or one described by `machine`."""
    drivers = []

    def open_runtime(home="home", epoch=1, machine=None, **more):
        if machine:
            monkeypatch.setattr(hardware, "detect", lambda: machine)
        settings = Settings(home=tmp_path / home, locks=tmp_path / "locks", **more)
        drivers.append(Driver(LocalRuntime(settings), epoch))
        return drivers[-1]

    yield open_runtime
    for driver in drivers:
        driver.finish()
