"""Keys, and the usage that is counted against them."""

import hashlib
import secrets

from msgspec import Struct


class Key(Struct, frozen=True):
    id: int
    name: str
    digest: str
    admin: bool = False
    models: tuple[str, ...] | None = None
    rpm: int | None = None
    tpm: int | None = None
    concurrent: int | None = None
    created: float = 0.0
    revoked: bool = False

    def allows(self, called: str, model: str) -> bool:
        """A key for a model covers its aliases and adapters. A key for one of those does not."""
        return self.models is None or called in self.models or model in self.models


class Usage(Struct):
    """Counts for one key and model. The key is empty where none was needed."""

    key: str
    model: str
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0


def new_secret() -> str:
    return "sk-stoker-" + secrets.token_urlsafe(32)


def digest_of(secret: bytes) -> str:
    """Secrets are 256 random bits, so a fast hash is enough."""
    return hashlib.sha256(secret).hexdigest()
