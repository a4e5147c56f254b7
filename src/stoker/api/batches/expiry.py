"""How long a client asks for a file to be kept."""

from stoker.spec.errors import BadInput

_HOUR, _MONTH = 3600, 30 * 86_400


def lifetime(anchor: object, seconds: object, param: str) -> int | None:
    """OpenAI's `{anchor, seconds}`, within its bounds."""
    if anchor is None and seconds is None:
        return None
    digits = str(seconds)
    if anchor != "created_at" or not (digits.isdecimal() and len(digits) < 9):
        raise BadInput(f"`{param}` needs the anchor `created_at`, and whole seconds.", param=param)
    if not _HOUR <= int(digits) <= _MONTH:
        raise BadInput(f"`{param}.seconds` must be between {_HOUR} and {_MONTH}.", param=param)
    return int(digits)
