"""Makes docs/reference/commands.md from the binary's own help, and fails if the page is out of date.

To renew the page, run this with ICELOCK_UPDATE_SNAPSHOTS=1.
"""

import os
import re
import subprocess
from pathlib import Path

from conftest import BINARY

PAGE = Path(__file__).parents[2] / "docs/reference/commands.md"
INTRODUCTION = """# Commands

This page lists every command with its arguments. It is generated from `icelock COMMAND --help`; see
[CONTRIBUTING.md](../../CONTRIBUTING.md#add-a-command) for how to renew it. The [guides](../../README.md#manual)
say which commands to use for a task.
"""


def help_of(words):
    environment = {"PATH": os.environ["PATH"], "COLUMNS": "100"}
    ran = subprocess.run([BINARY, *words, "--help"], env=environment, capture_output=True, text=True, check=True)
    return re.sub(r" +$", "", ran.stdout, flags=re.MULTILINE).replace(BINARY.name, "icelock")


def sections(words):
    """The section of a command, and then those of its subcommands."""
    page = help_of(words)
    # The global options are the same everywhere, so only the first section has them.
    own = page.split("Global options:")[0] if words else page
    heading = " ".join(["#" * max(2, len(words) + 1), "icelock", *words])
    yield f"{heading}\n\n```text\n{own.rstrip()}\n```\n"

    listed = "".join(re.findall(r"Commands:\n(.*?)\n\n", page, re.DOTALL))
    for command in re.findall(r"^  (\S+)", listed, re.MULTILINE):
        if command != "help":
            yield from sections([*words, command])


def test_the_command_reference_is_what_the_binary_says():
    page = "\n".join([INTRODUCTION, *sections([])])
    if "ICELOCK_UPDATE_SNAPSHOTS" in os.environ:
        PAGE.write_text(page)
    assert page.splitlines() == PAGE.read_text().splitlines()
