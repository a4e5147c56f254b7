"""README.md and docs/*.md, read as GitHub reads them: fenced blocks, links and anchors."""

import re
import shlex
from collections import Counter
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
SHELLS = ("sh", "bash", "console")


@dataclass(frozen=True)
class Example:
    """A fenced block, or one command of a shell block."""

    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def words(self):
        return shlex.split(self.text, comments=True)


@cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text())


def examples(page):
    found = []
    for token in _tokens(page):
        if token.type not in ("fence", "code_block"):
            continue
        language, first = token.info.strip(), token.map[0] + 2
        if language in SHELLS or (not language and re.match(r"stoker [ -~]*\n", token.content)):
            commands = _commands(token.content, prompted=language == "console")
            found += [Example(page, first + at, "sh", command) for at, command in commands]
        else:
            found.append(Example(page, first, language, token.content))
    return found


def _commands(script, prompted):
    """Each command, with its line's offset. Where there are prompts, other lines are output."""
    for line in re.finditer(r"(?:.*\\\n)*.+", script):
        if line[0].startswith("#") or (prompted and not line[0].startswith("$ ")):
            continue
        for command in line[0].removeprefix("$ ").replace("\\\n", "").split(" && "):
            yield script.count("\n", 0, line.start()), command.strip()


def links(page):
    inline = (child for token in _tokens(page) for child in token.children or ())
    return [target for child in inline if (target := child.attrGet("href") or child.attrGet("src"))]


def anchors(page):
    tokens, seen, found = _tokens(page), Counter(), set()
    for opening, title in pairwise(tokens):
        if opening.type == "heading_open":
            words = "".join(child.content for child in title.children)
            slug = re.sub(r"[^\w -]", "", words.lower()).replace(" ", "-")
            found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
            seen[slug] += 1
    return found
