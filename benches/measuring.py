"""Times a command, and samples its memory."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROUNDS = int(os.environ.get("ROUNDS", "5"))
MIB = 1 << 20


@dataclass
class Run:
    seconds: float
    memory: int
    stored: int = 0


def anonymous_memory(pid: str) -> int:
    """Of a process and all that it has started."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        children = " ".join(task.read_text() for task in Path(f"/proc/{pid}/task").glob("*/children")).split()
    except OSError:
        return 0
    own = sum(int(line.split()[1]) << 10 for line in lines if line.startswith("RssAnon"))
    return own + sum(map(anonymous_memory, children))


def measure(command: list[Any], folder: Path) -> tuple[Run, str]:
    os.sync()
    peak, ended, started = [0], threading.Event(), time.monotonic()
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def sample() -> None:
        while not ended.wait(0.05):
            peak[0] = max(peak[0], anonymous_memory(str(process.pid)))

    threading.Thread(target=sample).start()
    printed, said = process.communicate()
    ended.set()
    if process.returncode:
        sys.exit(f"{command}: {said}")
    return Run(time.monotonic() - started, peak[0]), printed


def timed(work: Callable[[], object]) -> float:
    started = time.monotonic()
    work()
    return time.monotonic() - started
