"""What an engine inherits of Stoker's environment. A model's `env` can hand anything back."""

import re
from collections.abc import Mapping

_SECRET = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD)(_|$)|^PGPASS")
_PASSWORD_IN_URL = re.compile(r"://[^/@\s]*:[^/@\s]*@")
# They would mix Stoker's packages into the engine's.
_PYTHON = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")
_NO_TELEMETRY = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def for_command(environ: Mapping[str, str]) -> dict[str, str]:
    """The user's own program gets everything but Stoker's secrets."""
    kept = {
        name: value
        for name, value in environ.items()
        if not (name.startswith(("STOKER_", "PG")) and _is_secret(name, value))
    }
    return {"PYTHONUNBUFFERED": "1"} | kept | _NO_TELEMETRY


def inherited(environ: Mapping[str, str]) -> dict[str, str]:
    """An engine that Stoker installs may run a model's code, so it gets nobody's secrets."""
    return {
        name: value
        for name, value in for_command(environ).items()
        if name not in _PYTHON and not _is_secret(name, value)
    }


def _is_secret(name: str, value: str) -> bool:
    if name.lower().endswith("_proxy"):
        return False
    return bool(_SECRET.search(name) or _PASSWORD_IN_URL.search(value))
