"""How long `icelock export` takes against a large memory: python benches/exports.py BINARY FLIGHTS_FOLDER.

FLIGHTS_FOLDER has flights-2013-0N.csv.gz. The tables are written by PyIceberg, and exports are left pending, which
the memory treats as released.
"""

import json
import operator
import random
import subprocess
import sys
import tempfile
import time
import uuid
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.io.pyarrow import parquet_file_to_data_file
from pyiceberg.manifest import ManifestEntry, ManifestEntryStatus, ManifestFile
from pyiceberg.table import Table

DIMENSIONS = ["month", "day", "hour", "carrier", "origin", "dest"]
SETTINGS = """name = "bench"
labels.levels = ["OPEN"]
people.analyst = { key = "analyst.pub", roles = ["analyst"], clearance = "OPEN" }
destinations.partner = { path = "outbox/partner", label = "OPEN" }
"""


class Site:
    def __init__(self, binary: Path, root: Path) -> None:
        self.binary, self.root = binary, root
        (root / "icelock.toml").write_text(SETTINGS)
        self.run("keygen", "analyst")
        self.run("init")
        self.catalog = SqlCatalog("icelock", uri=f"sqlite:///{root}/state/catalog.db", warehouse=f"file://{root}/other")
        self.catalog.create_namespace("bench")

    def run(self, *words: str) -> Any:
        ran = subprocess.run([self.binary, *words, "--json"], cwd=self.root, stdout=subprocess.PIPE, check=True)
        return json.loads(ran.stdout)

    def declare(self, name: str, schema: pa.Schema) -> Table:
        metrics = [{"name": "flights", "agg": "count"}, {"name": "miles", "agg": "sum", "expr": "distance"}]
        dimensions = [{"name": dimension} for dimension in DIMENSIONS]
        file = {"name": name, "table": f"bench.{name}", "label": "OPEN", "dimensions": dimensions, "metrics": metrics}
        (self.root / f"metrics/{name}.yaml").write_text(json.dumps({**file, "disclosure": {"unit": "row"}}))
        return self.catalog.create_table(f"bench.{name}", schema)

    def export(self, *question: str) -> tuple[float, int]:
        """The seconds that the whole command took, and how many rows would leave."""
        started = time.monotonic()
        asked = self.run("export", *question, "--to", "partner", "--purpose", "timing", "--key", "analyst")
        return time.monotonic() - started, self.run("show", asked["id"])["rows"]


def many_releases(site: Site, rows: pa.Table) -> None:
    site.declare("many", rows.schema).append(rows)
    chance, earlier = random.Random(1), []
    for _ in range(100):
        by = chance.sample(DIMENSIONS, chance.choice([1, 2]))
        filtered = chance.choice([name for name in DIMENSIONS if name not in by])
        condition = f"{filtered}{chance.choice(['=', '!='])}{rows[filtered][chance.randrange(len(rows))]}"
        earlier.append(site.export("many.flights", "--by", ",".join(by), "--where", condition))
    print(f"100 releases of {sum(left for _, left in earlier)} cells in all: the slowest took {max(earlier)[0]:.1f} s")
    by = ["month", "day", "dest"]
    seconds, left = site.export("many.flights", "--by", ",".join(by))
    print(f"then {len(rows.group_by(by).aggregate([]))} cells, of which {left} leave: {seconds:.1f} s", flush=True)


def delivery(table: Table, commit: Any, rows: pa.Table) -> ManifestFile:
    """A data file and a manifest of its own, as icelock writes for each delivery."""
    path = f"{table.location().removeprefix('file://')}/{uuid.uuid4()}.parquet"
    pq.write_table(rows.cast(table.schema().as_arrow()), path, compression="zstd")
    file = parquet_file_to_data_file(table.io, table.metadata, path)
    with commit.new_manifest_writer(table.spec()) as writer:
        writer.add(ManifestEntry.from_args(status=ManifestEntryStatus.ADDED, snapshot_id=None, data_file=file))
    manifest: ManifestFile = writer.to_manifest_file()
    return manifest


def daily(site: Site, rows: pa.Table) -> None:
    table, size, times = site.declare("daily", rows.schema), len(rows) // 9000, []
    for day in range(30):
        with table.transaction() as transaction, transaction.update_snapshot().fast_append() as commit:
            manifests = [delivery(table, commit, rows.slice(n * size, size)) for n in range(day * 300, day * 300 + 300)]
            commit._process_manifests = partial(operator.add, manifests)  # type: ignore[method-assign]
        times.append(site.export("daily.flights", "daily.miles", "--by", "carrier,dest")[0])
    if len(list(table.scan().plan_files())) != 9000:
        raise SystemExit("the table was not built as meant")
    print(f"30 daily exports over 9,000 files: the first took {times[0]:.1f} s, and the slowest {max(times):.1f} s")


def main(binary: str, data: str) -> None:
    months = [pyarrow.csv.read_csv(path) for path in sorted(Path(data).glob("flights-2013-*.csv.gz"))]
    rows = pa.concat_tables(month.select([*DIMENSIONS, "distance"]) for month in months)
    with tempfile.TemporaryDirectory() as root:
        site = Site(Path(binary).resolve(), Path(root))
        many_releases(site, rows)
        daily(site, rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
