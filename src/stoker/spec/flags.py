"""Engine flags, from a command line or a spec, in one spelling. It stays light, for commands."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any, Final

from stoker.spec.errors import BadInput
from stoker.spec.names import did_you_mean


def _each(flags: str, advice: str) -> dict[str, str]:
    return dict.fromkeys(flags.split(), advice)


OWNED: Final = {
    **_each(
        "host port uds root-path grpc grpc-port",
        "Only the gateway reaches an engine; `stoker serve --host --port` sets its address.",
    ),
    **_each(
        "ssl-keyfile ssl-certfile ssl-ca-certs ssl-cert-reqs ssl-ciphers enable-ssl-refresh",
        "Clients connect to the gateway, not to the engine.",
    ),
    **_each(
        "nnodes node-rank master-addr master-port headless",
        "A replica's nodes follow from its tensor and pipeline parallel size.",
    ),
    "api-key": "Make keys with `stoker keys create`.",
    "middleware": "It guards the engine's routes.",
    "served-model-name": "Use the model's name and `aliases`.",
    "lora-modules": "Use `adapters`.",
    "model": "Use `source`.",
    "revision": "Use `revision`, or --revision before the `--`.",
    "config": "Put that file's flags in `args`.",
}

# A value of --chat-template: the model's own template if it has one, and else `plain`.
OWN_OR_PLAIN: Final = "own-or-plain"

# vLLM's short spellings. Placement reads the parallel sizes, so it must see their long names.
_SHORT: Final = {
    "-ac": "attention-config",
    "-asc": "api-server-count",
    "-cc": "compilation-config",
    "-dcp": "decode-context-parallel-size",
    "-dp": "data-parallel-size",
    "-ep": "enable-expert-parallel",
    "-n": "nnodes",
    "-O": "optimization-level",
    "-pcp": "prefill-context-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-q": "quantization",
    "-r": "node-rank",
    "-sc": "speculative-config",
    "-tp": "tensor-parallel-size",
}
_FLAG: Final = re.compile(r"--?[A-Za-z][\w.+-]*(=|$)")
_NAME: Final = re.compile(r"[a-z][a-z0-9-]*(\.[\w-]+){0,16}", re.ASCII)
_DEEPEST: Final = 32


def flag_name(flag: str) -> str:
    """`--Max_Model_Len` is `max-model-len`. What follows a dot is a JSON key, and is kept."""
    head, dot, keys = flag.strip().partition(".")
    head = _SHORT.get(head) or head.lstrip("-").replace("_", "-").lower()
    return head + dot + keys


def check_flag(flag: str, value: object) -> str:
    """The flag's one spelling, if a user may pass it with this value."""
    name = flag_name(flag)
    head = name.partition(".")[0]
    if not _NAME.fullmatch(name):
        raise BadInput(f"{flag[:80]!r} is not a flag's name. Write `max-model-len: 4096`.")
    # The engine's parser takes any prefix of a flag for the flag.
    owned = head if head in OWNED else next((o for o in OWNED if o.startswith(head)), None)
    if owned:
        short = "" if owned == head else f", and --{head} is short for it"
        raise BadInput(f"Stoker sets --{owned} itself{short}. {OWNED[owned]}", param=f"args.{name}")
    if value is None and head == name:
        raise BadInput(f"--{name} has no value. Give it one, or `true`.", param=f"args.{name}")
    for word in value if isinstance(value, list) and head == name else [value]:
        if isinstance(word, str) and ("\0" in word or _FLAG.match(word)):
            raise BadInput(
                f"The value of --{name} holds a zero byte, or looks like another flag. "
                "Give each flag a key of its own.",
                param=f"args.{name}",
            )
    _check_depth(value)
    return name


def _check_depth(value: object) -> None:
    level = [value]
    for _ in range(_DEEPEST + 1):
        holders = [each for each in level if isinstance(each, dict | list)]
        if not holders:
            return
        level = [
            inner
            for holder in holders
            for inner in (holder.values() if isinstance(holder, dict) else holder)
        ]
    raise BadInput(f"A flag's value is nested more than {_DEEPEST} deep.")


def parse_flags(argv: Sequence[str]) -> dict[str, Any]:
    """What follows `--` on a command line, as `args`. The last of a repeated flag wins."""
    words: dict[str, list[str]] = {}
    current: list[str] | None = None
    for word in argv:
        word = re.sub(r"^-O(\d)$", r"-O=\1", word)
        if _FLAG.match(word):
            flag, equals, value = word.partition("=")
            words.pop(_opposite(flag_name(flag)), None)
            current = words[flag_name(flag)] = [value] if equals else []
        elif current is None:
            raise BadInput(f"{word!r} follows no flag. Write `-- --max-model-len 4096`.")
        else:
            current.append(word)
    args = {name: _value(given, nested="." in name) for name, given in words.items()}
    return {check_flag(name, value): value for name, value in args.items()}


def _value(words: list[str], *, nested: bool) -> Any:
    if not words:
        return True
    values = [_decoded(word, nested=nested) for word in words]
    return values if len(values) > 1 else values[0]


def _decoded(word: str, *, nested: bool) -> Any:
    """JSON where the engine would be handed the same thing again, and the word otherwise."""
    try:
        value = json.loads(word)
        # An escape for half of a character is JSON, and could not be stored once decoded.
        spelled = json.dumps(value, allow_nan=False, ensure_ascii=False).encode().decode()
    except (ValueError, RecursionError):
        return word
    if nested or isinstance(value, dict):
        return value
    return value if isinstance(value, int | float) and spelled == word else word


def _opposite(name: str) -> str:
    return name.removeprefix("no-") if name.startswith("no-") else f"no-{name}"


def merge_args(
    old: Mapping[str, Any], new: Mapping[str, Any], unset: Iterable[str] = ()
) -> dict[str, Any]:
    """`new` over `old`. `--no-x` replaces `--x`, and `--x.key` changes one key of `--x`."""
    merged = deepcopy(dict(old))
    for name in map(flag_name, unset):
        if name not in old:
            hint = did_you_mean(f"--{name}", (f"--{known}" for known in old))
            raise BadInput(f"The model has no flag --{name} to unset.{hint}", param="unset")
        merged.pop(name, None)
    for flag, value in sorted(new.items(), key=lambda item: "." in item[0]):
        name, *keys = flag_name(flag).split(".")
        merged.pop(_opposite(name), None)
        merged[name] = _with_key(merged.get(name), keys, deepcopy(value))
    return merged


def _with_key(within: object, keys: list[str], value: object) -> object:
    if not keys:
        return value
    if isinstance(within, str):
        within = _decoded(within, nested=True)
        _check_depth(within)
    mapping = within if isinstance(within, dict) else {}
    mapping[keys[0]] = _with_key(mapping.get(keys[0]), keys[1:], value)
    return mapping


def parse_bounds(text: str) -> tuple[int, int]:
    """The least and most replicas in `N` or `MIN:MAX`."""
    found = re.fullmatch(r"\s*(\d{1,9})\s*(?::\s*(\d{1,9})\s*)?", text)
    if not found:
        raise BadInput(f"{text[:40]!r} is not a number of replicas. Write 2, or MIN:MAX as in 0:4.")
    least, most = int(found[1]), int(found[2] or found[1])
    if least > most:
        raise BadInput(f"The least replicas, {least}, are more than the most, {most}.")
    return least, most
