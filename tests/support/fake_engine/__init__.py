"""A stand-in for vLLM that starts at once, answers deterministically and fails on order.

    with FakeEngine(token_rate=100) as engine:      # a model with urls: [engine.url]
        engine.fault("cut", after=5)
    fake_command(registry=str(folder))              # a model with command: [...]
    vllm = FakeVllm(tmp_path / "vllm")              # a model with engine: str(vllm) and
    weights = fake_weights(tmp_path / "weights")    # source: str(weights)

`knobs.py` lists what can be set. `tests/test_engine_contract.py` holds it to real vLLM.
"""

from .environment import FakeVllm, fake_adapter, fake_weights
from .handle import FakeEngine, Remote, fake_command, running

__all__ = [
    "FakeEngine",
    "FakeVllm",
    "Remote",
    "fake_adapter",
    "fake_command",
    "fake_weights",
    "running",
]
