"""A site that a benchmark fills and exports from, with the people of the example site."""

import contextlib
import csv
import json
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PEOPLE = ["operator", "reviewer1", "reviewer2", "analyst", "auditor"]


class Gate:
    def __init__(self, binary: Path, root: Path) -> None:
        """`root` already has the configuration."""
        self.binary = binary.resolve()
        self.root = root
        self.sequences: dict[str, int] = {}
        self.releases = 0
        (root / "keys").mkdir()
        for person in PEOPLE:
            self.run("keygen", person)
            shutil.copy(root / f"{person}.pub", root / "keys")
        self.run("init")

    def run(self, *words: str) -> Any:
        ran = subprocess.run([self.binary, *words, "--json"], cwd=self.root, capture_output=True, text=True)
        if ran.returncode:
            raise SystemExit(f"icelock {' '.join(words)}: exit status {ran.returncode}\n{ran.stderr}")
        return json.loads(ran.stdout)

    def approve(self, request: Any, expected: str) -> None:
        for reviewer in ["reviewer1", "reviewer2"][: request["approvals"]["needed"]]:
            request = self.run("approve", request["id"], "--key", reviewer, "--reason", "fine")
        if request["state"] != expected:
            raise SystemExit(f"{request['id']} is {request['state']}, not {expected}")

    def publish(self, feed: str, file: Path) -> None:
        """The file is deleted."""
        self.sequences[feed] = self.sequences.get(feed, 0) + 1
        headers = ["--feed", feed, "--sequence", str(self.sequences[feed]), "--label", "INTERNAL"]
        self.run("pack", *headers, "--key", "operator", "--out", "inbox", str(file))
        file.unlink()
        (request,) = self.run("ingest")
        self.approve(request, "published")

    def release(self, request: Any) -> list[dict[str, str]]:
        """The rows of the file that reaches the destination."""
        self.approve(request, "released")
        self.releases += 1
        with open(self.root / f"outbox/partner/partner-{self.releases:06}.csv", newline="") as file:
            return list(csv.DictReader(file))


def export_words(*question: str) -> list[str]:
    return ["export", *question, "--to", "partner", "--purpose", "benchmark", "--key", "analyst"]


@contextlib.contextmanager
def site_folder(kept: Path | None) -> Iterator[Path]:
    """A new folder, which is temporary unless one is named."""
    if kept is None:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
    elif kept.exists():
        raise SystemExit(f"{kept} exists already: name a new folder")
    else:
        kept.mkdir(parents=True)
        yield kept.resolve()
