"""The parts of benches/ingest.py that ask whether small work stays small beside large tables, backlogs and sites."""

import importlib
import os
import random
import shutil
import statistics
import subprocess
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lineitem import Site, contract, generate, markers, signatures
from measuring import MIB, ROUNDS, measure, timed
from peers import source

CHANGED_ROWS = 1000
EVENTS = {
    "apiVersion": "v3.1.0",
    "schema": [
        {
            "name": "events",
            "properties": [
                {"name": "id", "logicalType": "string", "physicalType": "uuid", "primaryKey": True},
                {"name": "amount", "logicalType": "integer"},
            ],
        }
    ],
}


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def processor_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


class SmallWork:
    def __init__(self, binary: Path, folder: Path) -> None:
        self.binary, self.folder = binary, folder
        self.duckdb: Any = importlib.import_module("duckdb")

    def site(self, terms: dict[str, Any], settings: str = "", rules: str = "") -> Site:
        return Site(self.binary, self.folder / "site", rules or markers(), terms, settings)

    def publish(self, site: Site, data: Path) -> tuple[float, int, int]:
        """The seconds to stage and approve a delivery, the peak memory, and the bytes that the warehouse gains."""
        site.pack(data)
        before = size_of(site.root / "state/warehouse")
        approve = f"approve I-{site.sequences['lineitem']} --key reviewer --reason fine"
        runs = [measure([self.binary, *line.split()], site.root)[0] for line in ["ingest", approve]]
        assert site.run(f"show I-{site.sequences['lineitem']}")["state"] == "published"
        written = size_of(site.root / "state/warehouse") - before
        return sum(run.seconds for run in runs), max(run.memory for run in runs), written

    def publish_each(self, title: str, site: Site, make: Callable[[int], Path]) -> float:
        times, memories, sizes = zip(*(self.publish(site, make(number)) for number in range(ROUNDS)), strict=True)
        seconds: float = statistics.median(times)
        print(f"  {title}: {seconds:.3f} s ({min(times):.3f} to {max(times):.3f}),", end=" ")
        print(f"{max(memories) / MIB:.0f} MiB, {statistics.median(sizes) / 1e3:.0f} kB written")
        return seconds

    def upsert(self) -> None:
        print("An upsert of rows from all over the table, staged and approved")
        times = [self.upsert_onto(title, scale) for title, scale in [("300,000", 0.05), ("30 million", 5.0)]]
        print(f"  A hundred times the table takes {times[1] / times[0]:.1f} times as long.")

    def upsert_onto(self, title: str, scale: float) -> float:
        data, changed = generate(self.folder, scale), self.folder / "changed.csv"
        site = self.site(contract(has_key=True), 'mode = "upsert"')
        seconds, memory, written = self.publish(site, data)
        print(f"  Loading {title} rows: {seconds:.1f} s, {memory / MIB:.0f} MiB, {written / 1e6:.0f} MB written")
        sample = f"FROM {source(data)} USING SAMPLE reservoir({(CHANGED_ROWS + 1) * ROUNDS} ROWS) REPEATABLE (1)"
        self.duckdb.sql(f"CREATE OR REPLACE TABLE sample AS FROM ({sample}) ORDER BY hash(l_comment)")

        def change(first: int, rows: int) -> Path:
            query = f"SELECT * REPLACE ('corrected' AS l_comment) FROM sample LIMIT {rows} OFFSET {first}"
            self.duckdb.sql(f"COPY ({query}) TO '{changed}'")
            return changed

        self.publish_each(f"1 row onto {title}", site, lambda number: change(number, 1))
        seconds = self.publish_each(
            f"1,000 rows onto {title}", site, lambda number: change(ROUNDS + number * CHANGED_ROWS, CHANGED_ROWS)
        )
        effect = site.run(f"show I-{site.sequences['lineitem']}")["effect"]
        assert (effect["changed"], effect["added"]) == (CHANGED_ROWS, 0)
        return seconds

    def uuid(self) -> None:
        print("1,000 random UUID keys appended, staged and approved")
        times = []
        for title, rows in [("300,000", 300_000), ("30 million", 30_000_000)]:
            data = self.folder / f"events-{rows}.parquet"
            if not data.exists():
                self.duckdb.sql(f"COPY (SELECT uuid() AS id, range AS amount FROM range({rows})) TO '{data}'")
            site = self.site(EVENTS)
            seconds, memory, _ = self.publish(site, data)
            print(f"  Loading {title} rows: {seconds:.1f} s, {memory / MIB:.0f} MiB")
            times.append(self.publish_each(f"Onto {title}", site, lambda _: self.events(CHANGED_ROWS)))
        print(f"  A hundred times the table takes {times[1] / times[0]:.1f} times as long.")

    def events(self, rows: int) -> Path:
        path = self.folder / "events.csv"
        path.write_text("id,amount\n" + "".join(f"{uuid.uuid4()},{random.randrange(1000)}\n" for _ in range(rows)))
        return path

    def backlog(self) -> None:
        unkeyed = {**EVENTS, "schema": [{"name": "events", "properties": [{"name": "id"}, {"name": "amount"}]}]}
        for title, terms in [("without a key", unkeyed), ("with random keys", EVENTS)]:
            print(f"Pending deliveries of 100 rows, {title}")
            few, many = (self.stage_and_approve(terms, count) for count in [100, 1000])
            ratios = [f"{after / before:.1f}" for before, after in zip(few, many, strict=True)]
            print("  Ten times as many: {} times the time, {} times the metadata, {} times to approve".format(*ratios))

    def stage_and_approve(self, terms: dict[str, Any], count: int) -> tuple[float, int, float]:
        site = self.site(terms)
        for _ in range(count):
            site.pack(self.events(100))
        staging = timed(lambda: site.run("ingest"))
        metadata = size_of(site.root / "state/warehouse/tpch/lineitem/metadata")
        batch = ",".join(f"I-{number + 1}" for number in range(count // 2))
        approve = f"approve --feed lineitem --clean --only {batch} --key reviewer --reason fine"
        digest = site.run(f"{approve} --dry-run")["digest"]
        approving = timed(lambda: site.run(f"{approve} --digest {digest}"))
        assert len(site.run("list --state published --kind delivery")) == count // 2
        print(f"  {count:,} staged in {staging:.1f} s, with {metadata / 1e6:.1f} MB of metadata.", end=" ")
        print(f"A batch of {count // 2} approved in {approving:.1f} s.")
        return staging, metadata, approving

    def rules(self) -> None:
        site, times = self.site(EVENTS, rules=signatures(10_000)), []
        # `init` has compiled the rules already.
        shutil.rmtree(site.root / "state/cache")
        for _ in range(ROUNDS + 1):
            site.pack(self.events(100))
            times.append(timed(lambda: site.run("ingest")))
        print(f"100 rows against 10,000 rules: {times[0]:.2f} s at first, then {statistics.median(times[1:]):.2f} s")

    def feeds(self) -> None:
        few, many = self.time_list(10), self.time_list(200)
        print(f"`list` with 10 feeds: {few:.3f} s, with 200: {many:.3f} s, which is {many / few:.1f} times")

    def time_list(self, feeds: int) -> float:
        site = self.site(contract(has_key=True))
        with (site.root / "icelock.toml").open("a") as settings:
            for number in range(feeds - 2):
                terms = (site.root / "contract.yaml").read_text().replace("l_comment", f"comment_{number}")
                (site.root / f"contract-{number}.yaml").write_text(terms)
                settings.write(f'[feeds.feed{number}]\ncontract = "contract-{number}.yaml"\nsigners = ["operator"]\n')
                settings.write(f'table = "tpch.table{number}"\nlabel = "INTERNAL"\n')
        site.run("init")
        return statistics.median(timed(lambda: site.run("list")) for _ in range(ROUNDS * 5))

    def idle(self) -> None:
        site, window = self.site(EVENTS), 60
        for number in range(20_000):
            (site.root / f"inbox/stray-{number}.csv").write_text("id\n")
        command = [str(self.binary), "serve", "--listen", "127.0.0.1:0"]
        with subprocess.Popen(command, cwd=site.root, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as service:
            try:
                time.sleep(15)
                before = processor_seconds(service.pid)
                time.sleep(window)
                used = processor_seconds(service.pid) - before
                assert service.poll() is None
            finally:
                service.terminate()
        print(f"An idle `serve` with 20,000 stray files: {used / window:.1%} of a core")
