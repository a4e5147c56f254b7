"""Take secrets out of text that another program wrote, before it is shown or stored."""

import os
import re

_PATTERNS = (
    re.compile(r"(?<=://)[^/\s@]+(?=@)"),
    re.compile(r"\b(?:hf_|sk-)[\w-]{8,}"),
    re.compile(r"(?<=[Bb]earer )[\w.~+/=-]{8,}"),
)
_ASSIGNED = re.compile(
    r"""(?i)((?:api[_-]?key|(?:hf|access|auth)[_-]token|secret|password|signature)["']?\s?[=:]\s?\[?["']?)[^\s"',&\]]+"""
)
_SECRET_NAME = re.compile("TOKEN|KEY|SECRET|PASSWORD")
_MASK = "***"


def redact(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= 8 and _SECRET_NAME.search(name):
            text = text.replace(value, _MASK)
    for pattern in _PATTERNS:
        text = pattern.sub(_MASK, text)
    return _ASSIGNED.sub(rf"\g<1>{_MASK}", text)
