"""Turning a file, as people really save it, into text."""

import codecs

from stoker.spec.errors import BadInput

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BY_ZERO_BYTES = {
    (False, True, True, True): "utf-32-le",
    (True, True, True, False): "utf-32-be",
    (False, True, False, True): "utf-16-le",
    (True, False, True, False): "utf-16-be",
}


def sniff_encoding(head: bytes) -> str:
    """The codec for a file that begins with these four bytes. It drops a byte order mark.

    Without a mark, zero bytes give the answer, since JSON and YAML begin with ASCII.
    """
    for mark, codec in _MARKS:
        if head.startswith(mark):
            return codec
    first, second, third, fourth = (byte == 0 for byte in head[:4].ljust(4, b" "))
    return _BY_ZERO_BYTES.get((first, second, third, fourth), "utf-8-sig")


def decode_text(data: bytes, where: str) -> str:
    """The text, with every kind of line end as `\\n`. A legacy code page is never guessed."""
    codec = sniff_encoding(data)
    try:
        return _plain_lines(data.decode(codec))
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(codec, errors="replace")
        line = _plain_lines(before).count("\n") + 1
        raise BadInput(
            f"{where}:{line}: byte 0x{error.object[error.start]:02x} is not "
            f"{codec.removesuffix('-sig').upper()}. Save the file as UTF-8."
        ) from None


def _plain_lines(text: str) -> str:
    # A second mark comes from a tool that added one without looking; so does `\r\r\n`.
    return text.lstrip("\ufeff").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
