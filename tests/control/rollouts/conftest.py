import itertools

import pytest

from tests.support.rollouts import QUICK, Subject
from tests.support.server import Stoker

NUMBERS = itertools.count()


@pytest.fixture(scope="package")
def rollout_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rollouts")
    with Stoker(folder / "home", env={**QUICK, "STOKER_LOCKS": str(folder / "locks")}) as server:
        yield server.start()


@pytest.fixture
def model(rollout_server, tmp_path):
    """A model to deploy on a shared server, with an old and a new made-up vLLM."""
    subject = Subject(rollout_server, f"model-{next(NUMBERS)}", tmp_path)
    yield subject
    subject.delete()
    rollout_server.wait(lambda: subject.view is None)
    assert subject.old.engines() == subject.new.engines() == []
    assert "Traceback" not in rollout_server.output, rollout_server.output
