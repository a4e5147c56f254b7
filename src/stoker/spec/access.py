"""What the admin API says about keys and their usage. Fields are only ever added."""

from typing import Annotated

from pydantic import BaseModel, Field

Limit = Annotated[int | None, Field(ge=1, le=10**15)]


class Grant(BaseModel):
    """What a key may do. A missing limit is no limit."""

    name: str
    admin: bool = Field(False, description="It may use the admin API, which can run commands")
    models: list[str] | None = Field(None, min_length=1, description="The models it may call")
    rpm: Limit = Field(None, description="Requests per minute")
    tpm: Limit = Field(None, description="Tokens per minute")
    concurrent: Limit = Field(None, description="Requests at once")


class KeyView(Grant):
    created: float
    revoked: bool


class NewKey(KeyView):
    key: str = Field(repr=False, description="The secret. It is stored hashed and shown only once")


class UsageView(BaseModel):
    key: str = Field(description="The key's name; empty where no key was needed")
    model: str
    requests: int
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = Field(description="The prompt tokens that came from an engine's cache")
