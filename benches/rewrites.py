"""What an export costs as a large table keeps changing: python benches/rewrites.py BINARY.

Before each export comes, in turn, a delivery of new rows, an upsert of scattered rows, or maintenance. Every export is
released, so each is protected against all before it. The figures are those of the whole `icelock export` command: its
time, and the most resident memory that it or its inspector had.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from gate import Gate, export_words, site_folder

CHANGED_ROWS = 1000
FIRST_TRIES = 5
BETWEEN_REPORTS = 30
REGIONS = 12
PRODUCTS = 5
QUESTIONS = [["region", "product"], ["region"], ["product"], ["region", "product"]]
SETTINGS = """name = "bench"
labels.levels = ["INTERNAL"]
people.operator = { key = "keys/operator.pub", roles = ["operator"], clearance = "INTERNAL" }
people.reviewer1 = { key = "keys/reviewer1.pub", roles = ["reviewer"], clearance = "INTERNAL" }
people.analyst = { key = "keys/analyst.pub", roles = ["analyst"], clearance = "INTERNAL" }
destinations.partner = { path = "outbox/partner", label = "INTERNAL", approvals = 1 }
"""
FEED = """
[feeds.{mode}]
mode = "{mode}"
contract = "contract.yaml"
table = "bench.sales"
label = "INTERNAL"
signers = ["operator"]
"""
COLUMNS = [
    {"name": "id", "logicalType": "integer", "primaryKey": True},
    {"name": "region", "logicalType": "string"},
    {"name": "product", "logicalType": "string"},
    {"name": "amount", "logicalType": "integer"},
]
METRICS = {
    "name": "sales",
    "table": "bench.sales",
    "label": "INTERNAL",
    "disclosure": {"unit": "row"},
    "dimensions": [{"name": "region"}, {"name": "product"}],
    "metrics": [{"name": "orders", "agg": "count"}, {"name": "revenue", "agg": "sum", "expr": "amount"}],
}
# A child's peak memory starts at its parent's, so a small process stands between this large one and icelock.
MEASURE = """
import resource, subprocess, sys, time
started = time.monotonic()
status = subprocess.call(sys.argv[1:])
print(time.monotonic() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
sys.exit(status)
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:.0f} MB"


class Sales:
    """The table's rows, and its figures by region and product. A row's id decides those two."""

    def __init__(self, gate: Gate) -> None:
        self.gate = gate
        self.chance = random.Random(1)
        self.amounts: list[int] = []
        self.figures: dict[str, Counter[tuple[str, str]]] = {"orders": Counter(), "revenue": Counter()}

    def append(self, count: int) -> None:
        ids = list(range(len(self.amounts), len(self.amounts) + count))
        self.amounts += [0] * count
        self.figures["orders"].update(map(cell_of, ids))
        self.send("append", ids)

    def upsert(self, count: int) -> None:
        self.send("upsert", self.chance.sample(range(len(self.amounts)), count))

    def send(self, feed: str, ids: list[int]) -> None:
        """With new amounts."""
        cells = list(map(cell_of, ids))
        for id, cell in zip(ids, cells, strict=True):
            amount = self.chance.randint(100, 999)
            self.figures["revenue"][cell] += amount - self.amounts[id]
            self.amounts[id] = amount
        columns = {
            "id": ids,
            "region": [region for region, _ in cells],
            "product": [product for _, product in cells],
            "amount": [self.amounts[id] for id in ids],
        }
        file = self.gate.root / "sales.parquet"
        pq.write_table(pa.table(columns), file)
        self.gate.publish(feed, file)

    def check(self, released: list[dict[str, str]]) -> int:
        """Returns how many figures have left."""
        count = 0
        for row in released:
            for metric, figures in self.figures.items():
                real = sum(
                    figure
                    for (region, product), figure in figures.items()
                    if row.get("region", region) == region and row.get("product", product) == product
                )
                if row[metric] not in ("", str(real)):
                    raise SystemExit(f"release {self.gate.releases} has {row}, and its {metric} should be {real}")
                count += bool(row[metric])
        if not count:
            raise SystemExit(f"release {self.gate.releases} has no figure")
        return count


def cell_of(id: int) -> tuple[str, str]:
    return f"region {id % REGIONS}", f"product {id // REGIONS % PRODUCTS}"


def make_site(binary: Path, root: Path) -> Gate:
    (root / "icelock.toml").write_text(SETTINGS + FEED.format(mode="append") + FEED.format(mode="upsert"))
    contract = {"apiVersion": "v3.1.0", "schema": [{"name": "sales", "properties": COLUMNS}]}
    (root / "contract.yaml").write_text(json.dumps(contract))
    (root / "metrics").mkdir()
    (root / "metrics/sales.yaml").write_text(json.dumps(METRICS))
    return Gate(binary, root)


def export(gate: Gate, by: list[str]) -> tuple[Any, Cost]:
    words = export_words("orders", "revenue", "--by", ",".join(by))
    ran = subprocess.run(
        [sys.executable, "-S", "-c", MEASURE, gate.binary, *words, "--json"],
        cwd=gate.root,
        capture_output=True,
        text=True,
    )
    if ran.returncode:
        raise SystemExit(f"export {gate.releases + 1} has failed:\n{ran.stderr}")
    seconds, kibibytes = ran.stderr.split()[-2:]
    return json.loads(ran.stdout), Cost(float(seconds), int(kibibytes) * 1024 / 1e6)


def first_export(gate: Gate) -> Cost:
    costs = []
    for _ in range(FIRST_TRIES):
        request, cost = export(gate, QUESTIONS[0])
        gate.run("withdraw", request["id"], "--key", "analyst")
        costs.append(cost)
    return Cost(statistics.median(cost.seconds for cost in costs), statistics.median(cost.megabytes for cost in costs))


def run(gate: Gate, rows: int, exports: int) -> None:
    sales = Sales(gate)
    sales.append(rows)
    first = first_export(gate)
    print(f"the first export of {rows:,} rows: {first}", flush=True)
    costs, released, asked = [], 0, 0
    for number in range(1, exports + 1):
        if number % 3 == 1:
            sales.append(CHANGED_ROWS)
        elif number % 3 == 2:
            sales.upsert(CHANGED_ROWS)
        else:
            gate.run("table", "maintain")
        is_reported = number % BETWEEN_REPORTS == 0 or number == exports
        # Those that are compared with the first ask what it asked.
        by = QUESTIONS[0 if is_reported else (number - 1) % len(QUESTIONS)]
        request, cost = export(gate, by)
        costs.append(cost)
        released += sales.check(gate.release(request))
        asked += 2 * (REGIONS if "region" in by else 1) * (PRODUCTS if "product" in by else 1)
        if is_reported:
            print(f"export {number}: {cost}, {cost.seconds / first.seconds:.2f} times as long", flush=True)
    worst = Cost(max(cost.seconds for cost in costs), max(cost.megabytes for cost in costs))
    print(f"the most of any: {worst}")
    print(f"{released:,} of {asked:,} figures have left, and each is right")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--rows", type=int, default=3_000_000)
    parser.add_argument("--exports", type=int, default=300)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="make the site in this new folder, and leave it")
    options = parser.parse_args()
    if options.rows < CHANGED_ROWS or options.exports < 1:
        parser.error(f"it needs at least {CHANGED_ROWS} rows and one export")
    with site_folder(options.keep) as root:
        run(make_site(options.binary, root), options.rows, options.exports)


if __name__ == "__main__":
    main()
