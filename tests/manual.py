"""The commands and links that the manual shows."""

import re
import shlex

from dspark_plugin.cli._path import _FOLDERS
from tests.support import ROOT

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    *sorted(ROOT.glob("docs/*.md")),
    *(
        ROOT / folder / "README.md"
        for folder in ("benchmarks", "examples", "sps_profiles", "dspark_plugin/drafter/smollm2")
    ),
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page, *start):
    """Each shell command that starts with these words, as its words."""
    for block in blocks(page, "sh"):
        block = re.sub(r"\$\(dspark path (\w+)\)", lambda found: str(_FOLDERS[found[1]]), block)
        for line in re.split(r"\n(?=\S)", block.replace("\\\n", "").replace("<the engine's flags>", "--flag")):
            if (words := shlex.split(line, comments=True))[: len(start)] == [*start]:
                yield words


def launch_line(*start):
    """The README's arguments for an engine."""
    [words] = commands(ROOT / "README.md", *start)
    return words[len(start) :]
