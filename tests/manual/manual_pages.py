"""The README, the changelog and the pages under docs/, cut into headings, prose and fenced blocks."""

import re
from dataclasses import dataclass
from functools import cache

from launch import ROOT

PAGES = [
    "README.md",
    "CHANGELOG.md",
    *sorted(str(path.relative_to(ROOT)) for path in (ROOT / "docs").rglob("*.md")),
]
_FENCE_OR_HEADING = re.compile(
    r"^ *```(?P<language>\S*)\n(?P<code>(?s:.*?))^ *```$|^#+ (?P<heading>.*)$", re.MULTILINE
)


@dataclass(frozen=True)
class Block:
    page: str
    #: The link to the heading above it, such as "docs/start.md#your-own-loop".
    section: str
    line: int
    language: str
    code: str

    def __str__(self):
        return f"{self.page}:{self.line}"


@cache
def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def anchor(heading):
    """As GitHub makes it."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def anchors(page):
    return [
        anchor(found["heading"]) for found in _FENCE_OR_HEADING.finditer(text_of(page)) if found["heading"]
    ]


def prose(page):
    return _FENCE_OR_HEADING.sub(lambda found: found["heading"] or "", text_of(page))


def blocks(language=None):
    chosen = []
    for page in PAGES:
        section = page
        for found in _FENCE_OR_HEADING.finditer(text_of(page)):
            if found["heading"]:
                section = f"{page}#{anchor(found['heading'])}"
            elif language in (None, found["language"]):
                line = text_of(page).count("\n", 0, found.start("code")) + 1
                chosen.append(Block(page, section, line, found["language"], found["code"]))
    return chosen
