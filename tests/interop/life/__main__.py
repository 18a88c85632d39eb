"""Runs seeds, and prints a line for each. One that fails keeps its site and the log of its steps."""

import argparse
import functools
import shutil
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from . import files, partner
from .steps import live

LAST_LINES = 40


def seeds(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def run_seed(options, seed):
    """Whether it passed, and what to print."""
    folder = Path(tempfile.mkdtemp(prefix=f"life-{seed}-", dir=options.folder)).resolve()
    started, lines = time.monotonic(), []
    try:
        if options.partner:
            partner.live(folder, seed, options.steps, lines.append)
        elif options.files:
            files.live(folder, seed, options.steps, lines.append)
        else:
            live(folder, seed, options.steps, lines.append, options.restore_every)
    except Exception:
        failure = traceback.format_exc()
        (folder / "log").write_text("\n".join([*lines, failure]))
        steps = [line for line in lines if line.startswith("step ")] or ["the start"]
        heading = f"seed {seed}: FAILED in {steps[-1]}; the site and the whole log are in {folder}"
        return False, "\n".join([heading, *lines[-LAST_LINES:], failure])
    shutil.rmtree(folder)
    kills = sum("-> -9" in line for line in lines)
    deletes = sum("with delete files" in line for line in lines)
    passed = f"passed {options.steps} steps, {deletes} of them on delete files, with {kills} kills"
    return True, f"seed {seed}: {passed} in {time.monotonic() - started:.0f} s"


def main():
    parser = argparse.ArgumentParser(prog="python -m life", description=__doc__)
    parser.add_argument("--seeds", type=seeds, default="0-9", help="one, or a range such as 0-99")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--jobs", type=int, default=1, help="how many seeds run at once")
    parser.add_argument("--folder", default="/dev/shm", help="where the sites are made")
    parser.add_argument("--restore-every", type=int, default=1, metavar="STEPS", help="for an unchanged backup")
    parser.add_argument("--partner", action="store_true", help="live with a partner's feed of related tables")
    parser.add_argument("--files", action="store_true", help="live with files in and out, and a following site")
    options = parser.parse_args()
    failed = []
    with ProcessPoolExecutor(options.jobs) as pool:
        outcomes = pool.map(functools.partial(run_seed, options), options.seeds)
        for seed, (has_passed, report) in zip(options.seeds, outcomes, strict=True):
            print(report, flush=True)
            if not has_passed:
                failed.append(seed)
    if failed:
        sys.exit(f"{len(failed)} of {len(options.seeds)} seeds failed: {failed}")


if __name__ == "__main__":
    main()
