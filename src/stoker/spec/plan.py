"""What the reconciler converges a model to. A rollout moves by storing one plan after another."""

from msgspec import Struct


class Target(Struct, frozen=True):
    """How much of one release should run, and how much traffic it gets."""

    release: int
    # None follows the model's scaled count.
    replicas: int | None = None
    share: float = 1.0
    on_trial: bool = False
    # What it keeps even if the scaled count is lower.
    least: int = 0


Plan = tuple[Target, ...]
