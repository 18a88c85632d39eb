"""What one more small delivery costs on a table that has had many: python benches/years.py BINARY [DELIVERIES].

Maintenance runs with its defaults after every 50 deliveries, as a schedule would have it. Each figure is the median of
the nine deliveries around it, and includes starting the two commands.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SETTINGS = """name = "bench"
labels.levels = ["OPEN"]
people.operator = { key = "operator.pub", roles = ["operator"], clearance = "OPEN" }
people.reviewer = { key = "reviewer.pub", roles = ["reviewer"], clearance = "OPEN" }
feeds.rows = { contract = "contract.yaml", table = "bench.rows", label = "OPEN", signers = ["operator"] }
"""
COLUMNS = [{"name": "id", "logicalType": "integer", "primaryKey": True}, {"name": "text", "logicalType": "string"}]
ROWS = 100
BETWEEN_MAINTENANCE = 50


def main(binary: str, deliveries: str = "2000") -> None:
    with tempfile.TemporaryDirectory() as root:

        def run(line: str) -> float:
            started = time.monotonic()
            subprocess.run([Path(binary).resolve(), *line.split()], cwd=root, capture_output=True, check=True)
            return time.monotonic() - started

        Path(root, "icelock.toml").write_text(SETTINGS)
        contract = {"apiVersion": "v3.1.0", "schema": [{"name": "rows", "properties": COLUMNS}]}
        Path(root, "contract.yaml").write_text(json.dumps(contract))
        for line in ["keygen operator", "keygen reviewer", "init"]:
            run(line)
        times, upkeep = [], []
        for number in range(1, int(deliveries) + BETWEEN_MAINTENANCE + 1):
            rows = "".join(f"{key},row {key}\n" for key in range(number * ROWS, (number + 1) * ROWS))
            Path(root, "rows.csv").write_text("id,text\n" + rows)
            run(f"pack --feed rows --sequence {number} --label OPEN --key operator --out inbox rows.csv")
            times.append(run("ingest") + run(f"approve I-{number} --key reviewer --reason fine"))
            if number % BETWEEN_MAINTENANCE == 0:
                upkeep.append(run("table maintain"))
        run("audit verify")
    tenth = statistics.median(times[5:14])
    print(f"the tenth: {tenth * 1000:.0f} ms")
    for when, some in [("just after", times[-BETWEEN_MAINTENANCE:][:9]), ("just before", times[-9:])]:
        seconds = statistics.median(some)
        print(f"after {deliveries}, {when} maintenance: {seconds * 1000:.0f} ms, {seconds / tenth:.2f} times that")
    print(f"the last maintenance: {upkeep[-1]:.2f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
