"""Runs the commands in docs/tutorial.md, and checks the output that the page shows.

Each `sh` block is run. A `text` block shows all that the `sh` block before it prints, with `...` in place of
any text within a line or, on a line by itself, any number of lines. A command that is meant to fail must be
written as `COMMAND || echo "exit status $?"`, so that the page shows its status.
"""

import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass

import pytest
from conftest import BINARY, ROOT

FENCED_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
END_OF_STEP = "=== end of step ==="


@dataclass
class Step:
    commands: str
    shown_output: str | None = None


def read_steps(page):
    """Refuses any block that would be neither run nor checked."""
    blocks = FENCED_BLOCK.findall(page)
    assert page.count("```") == 2 * len(blocks), "a code block is indented, or is not closed"
    steps = []
    for language, body in blocks:
        if language == "sh":
            steps.append(Step(body))
            continue
        assert language == "text", f"this block is neither `sh` nor `text`:\n{body}"
        assert steps and steps[-1].shown_output is None, f"no commands come before this output:\n{body}"
        steps[-1].shown_output = body
    assert steps, "the page has no commands"
    return steps


def run_steps(steps, scratch):
    """Runs all the steps in one shell, in an empty folder. Returns what each step printed."""
    programs = scratch / "bin"
    programs.mkdir()
    (programs / "icelock").symlink_to(BINARY)
    # Started through a symbolic link, Python would not find its virtual environment.
    (programs / "python3").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    (programs / "python3").chmod(0o755)
    environment = {key: value for key, value in os.environ.items() if not key.startswith("ICELOCK_")}
    environment["PATH"] = f"{programs}{os.pathsep}{environment['PATH']}"

    folder = scratch / "an empty folder"
    folder.mkdir()
    script = "".join(f"{step.commands}echo '{END_OF_STEP}'\n" for step in steps)
    ran = subprocess.run(
        ["bash", "-e", "-o", "pipefail", "-c", script],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=600,
        check=False,
    )
    *outputs, unfinished = ran.stdout.split(f"{END_OF_STEP}\n")
    if len(outputs) < len(steps):
        commands = steps[len(outputs)].commands
        raise AssertionError(f"these commands exited with {ran.returncode}:\n{commands}\nThey printed:\n{unfinished}")
    return outputs


def matches(shown, printed):
    pattern = ""
    for line in shown.splitlines():
        if line == "...":
            pattern += r"(?:.*\n)*"
        else:
            pattern += ".*".join(re.escape(part) for part in line.split("...")) + r"\n"
    return re.fullmatch(pattern, printed) is not None


def check_page(page, scratch):
    steps = read_steps(page)
    mismatches = []
    for step, printed in zip(steps, run_steps(steps, scratch), strict=True):
        if step.shown_output is not None and not matches(step.shown_output, printed):
            mismatches.append(f"{step.commands}\nThe page shows:\n{step.shown_output}\nThey printed:\n{printed}")
    assert not mismatches, "the page shows the wrong output for these commands:\n" + "\n".join(mismatches)


def test_the_tutorial_runs_and_prints_what_it_shows(tmp_path):
    check_page((ROOT / "docs/tutorial.md").read_text(encoding="utf-8"), tmp_path)


@pytest.mark.parametrize(
    ("commands", "shown", "complaint"),
    [
        ("false\necho one", "one", "exited with 1"),
        ("false | cat\necho one", "one", "exited with 1"),
        ('true || echo "exit status $?"', "exit status 1", "wrong output"),
        ("echo 12 rows", "13 ...", "wrong output"),
        ("echo one; echo two", "one", "wrong output"),
        ("echo one; echo two", "...\ntwo\n...\none\n...", "wrong output"),
    ],
)
def test_a_failed_command_or_invented_output_is_noticed(tmp_path, commands, shown, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_page(f"```sh\n{commands}\n```\n\n```text\n{shown}\n```\n", tmp_path)
