"""What a user asks for: a model's spec, and the part of it that decides a release."""

from pydantic import BaseModel, ConfigDict, Field, JsonValue


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Replicas(Strict):
    min: int = 1
    max: int = 1
    target: int = 64
    idle: float = 600.0
    warm: float = 0.0


class Resources(Strict):
    """What one replica takes. None follows the hardware and the parallel sizes."""

    gpus: float | None = None
    cpus: float | None = None
    memory: int | None = None
    custom: dict[str, float] = Field(default_factory=dict)


class Check(Strict):
    prompt: str
    matches: str


class Recipe(Strict):
    """The fields whose change makes a new release."""

    source: str | None = None
    revision: str | None = None
    engine: str = "auto"
    args: dict[str, JsonValue] = Field(default_factory=dict)
    env: dict[str, str] = Field(default_factory=dict)
    resources: Resources = Resources()
    command: tuple[str, ...] | None = None
    health: str = "/health"
    urls: tuple[str, ...] | None = None
    upstream_model: str | None = None
    api_key_env: str | None = None


class ModelSpec(Recipe):
    aliases: tuple[str, ...] = ()
    replicas: Replicas = Replicas()
    max_concurrent: int = 256
    public: bool = False
    adapters: dict[str, str] = Field(default_factory=dict)
    checks: tuple[Check, ...] = ()
    routes: tuple[str, ...] = ()

    @property
    def recipe(self) -> Recipe:
        return Recipe(**{name: getattr(self, name) for name in Recipe.model_fields})
