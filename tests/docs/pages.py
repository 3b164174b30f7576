"""The pages of the manual, and the examples on them."""

import re
from typing import NamedTuple

from tests.support.needs import ROOT

PAGES = {"README": ROOT / "README.md"} | {
    str(path.relative_to(ROOT / "docs").with_suffix("")): path
    for path in sorted(ROOT.glob("docs/**/*.md"))
}

_BLOCK = re.compile(r"(?:\bas\s`([^`\s]+)`:\n\n)?^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    file: str  # set if the sentence before it ends with: as `NAME`:
    language: str
    text: str


class Command(NamedTuple):
    line: str
    shown: str = ""

    def prints(self, output):
        """Whether that is what the page shows. Spacing aside; and `…` stands for any text."""
        parts = (re.escape(" ".join(part.split())) for part in self.shown.split("…"))
        return not self.shown or bool(re.fullmatch(".*".join(parts), " ".join(output.split())))


def blocks(page, language=None):
    found = map(Block._make, _BLOCK.findall(PAGES[page].read_text()))
    return [block for block in found if language in (None, block.language)]


def commands(page):
    """Each line of the `sh` blocks, and each `$` line of the `console` blocks with its output."""
    for block in blocks(page):
        text = re.sub(r"\s*\\\n\s*", " ", block.text)
        if block.language == "sh" and not block.file:
            yield from (Command(line) for line in map(_uncommented, text.splitlines()) if line)
        elif block.language == "console":
            for part in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                line, _, shown = part.partition("\n")
                yield Command(_uncommented(line), shown.strip())


def _uncommented(line):
    return re.sub(r"(^|\s)# .*", "", line).strip()
