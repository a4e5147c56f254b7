"""An engine's refusal that says when to come back."""

import math
import time
from datetime import UTC
from email.utils import parsedate_to_datetime

from stoker.gateway import replies
from stoker.gateway.bodies import decode
from stoker.gateway.calls import Answer
from stoker.spec.errors import StokerError


class Deferred(StokerError):
    """Raised in place of the engine's answer, since every front gives an error's `retry_after`."""

    def __init__(self, answer: Answer, retry_after: float) -> None:
        error = replies.shaped(decode(answer.body)["error"], answer.status)
        code, param = error["code"], error["param"]
        usual = "rate_limit_exceeded" if answer.status == 429 else "unavailable"
        super().__init__(
            error["message"],
            code=code if isinstance(code, str) and code else usual,
            param=param if isinstance(param, str) else None,
            retry_after=retry_after,
        )
        self.status = answer.status


def deferral(answer: Answer, retry_after: bytes) -> Deferred | None:
    """`answer` is a refusal in OpenAI's shape."""
    seconds = _seconds_in(retry_after) if answer.status in (429, 503) else None
    return None if seconds is None else Deferred(answer, seconds)


def _seconds_in(header: bytes) -> float | None:
    """The wait that a Retry-After gives, as a number or as a date. None if it gives neither."""
    text = header[:100].decode(errors="replace")
    try:
        seconds = float(text)
    except ValueError:
        try:
            date = parsedate_to_datetime(text)
            return max(0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time())
        except (ValueError, OverflowError):
            return None
    return seconds if 0 <= seconds < math.inf else None
