import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec import structs

from stoker.store import migrate
from stoker.store.database import Database
from tests.support.fake_engine import FakeEngine
from tests.support.fake_engine.knobs import Knobs
from tests.support.gateway import Rig


@pytest.fixture(scope="session")
def migrated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    database = Database(f"sqlite:///{folder}/stoker.db")
    migrate.upgrade(database, folder / "backups")
    database.close()
    return folder / "stoker.db"


@pytest.fixture
def gateway(migrated, tmp_path):
    """Starts a gateway with the given settings. All of one test share a store."""
    path = shutil.copy(migrated, tmp_path)
    with contextlib.ExitStack() as stack:

        def start(**settings):
            database = Database(f"sqlite:///{path}")
            stack.callback(database.close)
            rig = Rig(database, **settings)
            stack.callback(rig.close)
            return rig

        yield start


@pytest.fixture
def rig(gateway):
    return gateway()


@pytest.fixture(scope="package")
def shared_engines():
    started = []
    yield started
    for engine in started:
        engine.stop()


@pytest.fixture
def engines(shared_engines):
    """Gives that many fake engines, as good as new."""

    def take(count, **knobs):
        while len(shared_engines) < count:
            shared_engines.append(FakeEngine())
        for engine in shared_engines[:count]:
            if engine.process.poll() is not None:
                engine.start()
            engine.set(**structs.asdict(Knobs(**knobs)))
            engine.reset()
        return shared_engines[:count]

    return take


@pytest.fixture
def engine(engines):
    return engines(1)[0]


@pytest.fixture
def background():
    pool = ThreadPoolExecutor(32)
    yield pool.submit
    pool.shutdown(wait=False)
