"""Finds the manual's pages, and the code blocks in them."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
GUIDES = [ROOT / "docs/quickstart.md", *sorted((ROOT / "docs/guides").glob("*.md"))]

FENCED_BLOCK = re.compile(r"((?:^<!--[^\n]*-->\n)*)^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class CodeBlock:
    language: str
    text: str
    marks: dict[str, str]
    """The comments right above the block: `<!-- file: a.csv -->` gives `{"file": "a.csv"}`."""


def code_blocks(page):
    return [
        CodeBlock(language, text, marks=dict(re.findall(r"<!-- ([^:\n]+?)(?:: (.*))? -->", comments)))
        for comments, language, text in FENCED_BLOCK.findall(page.read_text())
    ]


def page_name(page):
    return str(page.relative_to(ROOT))
