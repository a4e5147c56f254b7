"""Engines' own pages of metrics, merged under current names and Stoker's labels.

prometheus_client's parser gives up on a page at its first bad line, and one engine's fault must
cost only that line.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Final, NamedTuple

from prometheus_client.core import Metric

from stoker.spec.renames import METRICS

# For each replica. vLLM has some hundreds for each of its data-parallel ranks.
MOST_SAMPLES: Final = 5000
_LONGEST_LINE: Final = 4096

# These are about the engine's web server, clash with Stoker's own, or have labels with no bound.
_LEFT_OUT: Final = ("http_", "process_", "python_", "stoker_", "vllm:lora_requests_info")
_SUFFIXES: Final = {
    "counter": ("",),
    "gauge": ("",),
    "histogram": ("_bucket", "_sum", "_count"),
    "summary": ("", "_sum", "_count"),
}

_NAME: Final = r"[A-Za-z_:][\w:]*+"
_LABEL: Final = re.compile(r'([A-Za-z_]\w*+)="((?:[^"\\]|\\.)*+)"', re.ASCII)
_COMMENT: Final = re.compile(rf"# (HELP|TYPE) ({_NAME}) (.*)", re.ASCII)
_SAMPLE: Final = re.compile(
    rf"(?P<name>{_NAME})(?:\{{(?P<labels>(?:{_LABEL.pattern},? ?)*+)\}})? +"
    r"(?P<value>[-+]?(?:\d++\.?\d*+(?:[eE][-+]?\d++)?|Inf)|NaN)(?: -?\d+)?",
    re.ASCII,
)
_ESCAPE: Final = re.compile(r"\\(.)")


class _Sample(NamedTuple):
    family: str
    kind: str
    meaning: str
    suffix: str
    labels: dict[str, str]
    value: float


def merge(pages: Iterable[tuple[dict[str, str], bytes]]) -> Iterable[Metric]:
    """Each page comes with the labels of its replica."""
    families: dict[str, Metric] = {}
    for ours, page in pages:
        # Some versions give a figure under its old name and its new one. It is kept once.
        seen = set()
        for sample in islice(_samples(page), MOST_SAMPLES):
            name = METRICS.get(sample.family, sample.family)
            if name not in families:
                base = name.removesuffix("_total") if sample.kind == "counter" else name
                families[name] = Metric(base, sample.meaning, sample.kind)
            labels = {f"exported_{k}" if k in ours else k: v for k, v in sample.labels.items()}
            series = name, sample.suffix, frozenset(labels.items())
            if series not in seen and families[name].type == sample.kind:
                seen.add(series)
                families[name].add_sample(name + sample.suffix, labels | ours, sample.value)
    return families.values()


def _samples(page: bytes) -> Iterator[_Sample]:
    said: dict[tuple[str, str], str] = {}
    typed = ""
    for line in page.decode(errors="replace").split("\n"):
        if len(line := line.strip()) > _LONGEST_LINE:
            continue
        if comment := _COMMENT.fullmatch(line):
            said[comment[1], comment[2]] = comment[3]
            typed = comment[2] if comment[1] == "TYPE" else typed
        elif match := _SAMPLE.fullmatch(line):
            name = match["name"]
            if name.startswith(_LEFT_OUT) or name.endswith("_created"):
                continue
            family, kind = _family_of(name, typed, said.get(("TYPE", typed), ""))
            labels = {k: _unescaped(v) for k, v in _LABEL.findall(match["labels"] or "")}
            if not any(label.startswith("__") for label in labels):
                meaning = _unescaped(said.get(("HELP", family), ""))
                suffix = name.removeprefix(family)
                yield _Sample(family, kind, meaning, suffix, labels, float(match["value"]))


def _family_of(name: str, typed: str, kind: str) -> tuple[str, str]:
    """`typed` and `kind` are from the last TYPE line."""
    belongs = name.startswith(typed) and name.removeprefix(typed) in _SUFFIXES.get(kind, ())
    # The exposition would add `_total` to a counter's name, but not to its samples'.
    if belongs and (kind != "counter" or name.endswith("_total")):
        return typed, kind
    return name, "unknown"


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda m: "\n" if m[1] == "n" else m[1], text) if "\\" in text else text
