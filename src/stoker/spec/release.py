"""What a replica runs, resolved and frozen."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from stoker.spec.model import Recipe

EngineKind = Literal["vllm", "transformers", "command", "urls"]
Task = Literal["generate", "embed", "score", "transcribe", "unknown"]


class Needs(BaseModel, frozen=True):
    """What one replica takes, over all its nodes."""

    gpus: float = 0
    cpus: float = 0
    memory: int = 0
    gpu_memory: int = 0
    ranks: int = 1
    custom: dict[str, float] = Field(default_factory=dict)


class Release(BaseModel):
    # Unknown fields are ignored, so that older code opens what newer code stored.
    model_config = ConfigDict(frozen=True, extra="ignore")

    recipe: Recipe
    kind: EngineKind
    engine: str
    packages: tuple[str, ...] = ()
    commit: str | None = None
    args: dict[str, JsonValue] = Field(default_factory=dict)
    task: Task = "unknown"
    served_name: str = "model"
    needs: Needs = Needs()
    notes: tuple[str, ...] = ()
