"""Times a large model from the inbox to `pending`, beside cp, sha256sum and yara, and measures a larger one's memory.

    python benches/files.py BINARY FOLDER [GIGABYTES [LARGER]]

It needs the program `yara`, and room for twice the larger file.
"""

import json
import os
import shutil
import statistics
import struct
import sys
from pathlib import Path

from gate import PEOPLE, Gate
from measuring import MIB, ROUNDS, Run, measure

GIGABYTE = 10**9
TENSOR_BYTES = 50 * 10**6
ROLES = {"reviewer1": "reviewer", "reviewer2": "reviewer"}
SETTINGS = """
name = "bench"
labels.levels = ["INTERNAL"]
feeds.models = { kind = "files", types = ["safetensors"], label = "INTERNAL", signers = ["operator"] }
[people]
"""


def write_model(path: Path, gigabytes: int) -> None:
    """Its weights are random, so that no scanner can skip over them."""
    count = gigabytes * GIGABYTE // TENSOR_BYTES
    tensor = {"dtype": "F16", "shape": [TENSOR_BYTES // 2]}
    offsets = [[number * TENSOR_BYTES, (number + 1) * TENSOR_BYTES] for number in range(count)]
    header = json.dumps({f"layer{start}": tensor | {"data_offsets": [start, end]} for start, end in offsets}).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for _ in range(count):
            file.write(os.urandom(TENSOR_BYTES))


def new_site(binary: Path, root: Path) -> Gate:
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir()
    person = '{0} = {{ key = "keys/{0}.pub", roles = ["{1}"], clearance = "INTERNAL" }}\n'
    people = "".join(person.format(name, ROLES.get(name, name)) for name in PEOPLE)
    (root / "icelock.toml").write_text(SETTINGS + people)
    return Gate(binary, root)


def pack(gate: Gate, model: Path) -> Gate:
    headers = ["--feed", "models", "--sequence", "1", "--label", "INTERNAL"]
    gate.run("pack", *headers, "--key", "operator", "--out", "inbox", str(model))
    return gate


def ingest(gate: Gate) -> Run:
    run, printed = measure([gate.binary, "ingest", "--json"], gate.root)
    if (state := json.loads(printed)[0]["state"]) != "pending":
        sys.exit(f"the delivery is {state}")
    return run


def stock_tools(site: Path, model: Path) -> list[float]:
    """The copy is synced, as the vault's is."""
    copy = site / "copy"
    commands = [
        ["sh", "-c", 'cp --reflink=never "$0" "$1" && sync "$1"', str(model), str(copy)],
        ["sha256sum", str(copy)],
        ["yara", "rules/starter.yar", str(copy)],
    ]
    seconds = [measure(command, site)[0].seconds for command in commands]
    copy.unlink()
    return seconds


def main() -> None:
    binary, folder = (Path(argument).resolve() for argument in sys.argv[1:3])
    sizes = [int(size) for size in sys.argv[3:]] or [4, 20]
    folder.mkdir(exist_ok=True)
    model, site = folder / "model.safetensors", folder / "site"

    write_model(model, sizes[0])
    ours, theirs = [], []
    for _ in range(ROUNDS):
        ours.append(ingest(pack(new_site(binary, site), model)))
        theirs.append(stock_tools(site, model))
    seconds, stock = statistics.median(run.seconds for run in ours), statistics.median(map(sum, theirs))
    parts = ", ".join(f"{statistics.median(times):.1f}" for times in zip(*theirs, strict=True))
    print(f"{sizes[0]} GB: icelock {seconds:.1f} s and {max(run.memory for run in ours) // MIB} MiB")
    print(f"cp, sha256sum and yara: {stock:.1f} s ({parts}); icelock takes {seconds / stock:.2f} times that")

    for gigabytes in sizes[1:]:
        write_model(model, gigabytes)
        gate = pack(new_site(binary, site), model)
        model.unlink()
        run = ingest(gate)
        print(f"{gigabytes} GB: icelock {run.seconds:.1f} s and {run.memory // MIB} MiB")
    model.unlink(missing_ok=True)
    shutil.rmtree(site)


if __name__ == "__main__":
    main()
