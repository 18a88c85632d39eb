"""`icelock ingest` beside its peers: python benches/ingest.py BINARY FOLDER [PART]...

The parts are: csv signatures formats key encrypted scale small export upsert uuid backlog rules feeds idle.
FOLDER keeps the generated data, and needs 20 GB for `scale`. docs/performance.md says what each part measures.
"""

import contextlib
import importlib
import itertools
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lineitem import COLUMNS, Site, contract, generate, markers, signatures
from measuring import MIB, ROUNDS, Run, measure, timed
from peers import source
from small_work import SmallWork

SCALE = 0.5
LARGE_PARTS = ["csv", "signatures", "formats", "key", "encrypted", "scale", "small", "export"]
SMALL_PARTS = ["upsert", "uuid", "backlog", "rules", "feeds", "idle"]


class Bench:
    def __init__(self, binary: Path, folder: Path) -> None:
        self.binary, self.folder, self.data = binary, folder, generate(folder, SCALE)
        self.rules = markers()
        self.duckdb: Any = importlib.import_module("duckdb")

    def site(self, has_key: bool = False, partition_by: tuple[str, ...] = (), mode: str = "append") -> Site:
        return Site(
            self.binary,
            self.folder / "site",
            self.rules,
            contract(has_key),
            f'partition_by = {json.dumps(partition_by)}\nmode = "{mode}"',
        )

    def ingest(self, site: Site) -> Run:
        run, printed = measure([self.binary, "ingest", "--json"], site.root)
        assert {request["state"] for request in json.loads(printed)} == {"pending"}
        return Run(run.seconds, run.memory, sum(path.stat().st_size for path in site.data_files()))

    def peer(self, name: str, data: Path, site: Site, has_key: bool) -> Run:
        out = self.folder / "peer"
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        command = [sys.executable, Path(__file__).with_name("peers.py").resolve(), name, data, site.root, out]
        run, printed = measure(command + ["key"] * has_key, out)
        return Run(float(printed.split()[-1]), run.memory, sum(path.stat().st_size for path in out.rglob("*.parquet")))

    def compare(self, title: str, data: Path, peers: list[str], has_key: bool = False) -> None:
        runs: dict[str, list[Run]] = {name: [] for name in ["icelock", *peers]}
        for _ in range(ROUNDS):
            site = self.site(has_key)
            site.pack(data)
            for name in peers:
                runs[name].append(self.peer(name, data, site, has_key))
            runs["icelock"].append(self.ingest(site))
        self.require_same_rows(data, site)
        ours = statistics.median(run.seconds for run in runs["icelock"])
        print(f"{title}, {data.stat().st_size / 1e6:.0f} MB")
        for name, all_runs in runs.items():
            times, stored = sorted(run.seconds for run in all_runs), all_runs[0].stored
            seconds, memory = statistics.median(times), max(run.memory for run in all_runs) / MIB
            line = f"  {name:9}{seconds:6.2f} s ({times[0]:.2f} to {times[-1]:.2f})"
            line += f" {memory:5.0f} MiB {stored / 1e6:6.1f} MB"
            ratios = (
                f"  icelock: {seconds / ours:.2f} times as fast, files {runs['icelock'][0].stored / stored:.2f} times"
            )
            print(line + ratios * (name != "icelock"))

    def require_same_rows(self, data: Path, site: Site) -> None:
        sources = [source(data), f"read_parquet({list(map(str, site.data_files()))})"]
        given, stored = (f"SELECT count(*), sum(hash({', '.join(COLUMNS)})) FROM {rows}" for rows in sources)
        assert self.duckdb.sql(given).fetchall() == self.duckdb.sql(stored).fetchall()

    def csv(self) -> None:
        self.compare("CSV", self.data, ["stitched", "duckdb", "polars"])

    def signatures(self) -> None:
        self.rules = signatures()
        self.compare("CSV against varied signatures", self.data, ["stitched", "duckdb"])
        self.rules = markers()

    def key(self) -> None:
        self.compare("CSV with a primary key", self.data, ["stitched", "duckdb"], has_key=True)

    def formats(self) -> None:
        for title, suffix in [("Parquet", ".parquet"), ("JSON Lines", ".jsonl"), ("CSV in gzip", ".csv.gz")]:
            data = self.data.with_suffix(suffix)
            if not data.exists():
                self.duckdb.sql(f"COPY (FROM {source(self.data)}) TO '{data}'")
            self.compare(title, data, ["stitched", "duckdb"])

    def encrypted(self) -> None:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
            gpg = ["gpg", "--homedir", home, "--batch", "--yes", "--quiet", "--passphrase", ""]
            try:
                subprocess.run([*gpg, "--quick-generate-key", "partner", "default", "default"], check=True)
                for title, flags in [("as GnuPG compresses it", []), ("uncompressed", ["--compress-level", "0"])]:
                    message = self.folder / "lineitem.csv.gpg"
                    encrypt = [*flags, "--output", str(message), "--recipient", "partner", "--sign", "--encrypt"]
                    subprocess.run([*gpg, *encrypt, self.data], check=True)
                    self.compare_with_gpg(title, gpg, message)
            finally:
                subprocess.run(["gpgconf", "--homedir", home, "--kill", "all"], check=True)

    def compare_with_gpg(self, title: str, gpg: list[str], message: Path) -> None:
        plain, encrypted, peer = [], [], []
        for _ in range(ROUNDS):
            site = self.site()
            site.pack(self.data)
            plain.append(self.ingest(site))
            site = self.site()
            site.trust_gnupg(*(subprocess.check_output([*gpg, flag]) for flag in ["--export", "--export-secret-keys"]))
            shutil.copy(message, site.root / "inbox")
            encrypted.append(self.ingest(site))
            peer.append(measure([*gpg, "--output", "decrypted", "--decrypt", message], self.folder)[0])
        self.require_same_rows(self.data, site)
        without, ours, theirs = (statistics.median(run.seconds for run in runs) for runs in (plain, encrypted, peer))
        print(f"Signed and encrypted, {title}, {message.stat().st_size / 1e6:.0f} MB: {ours:.2f} s", end=" ")
        print(f"and {max(run.memory for run in encrypted) / MIB:.0f} MiB. Plain: {without:.2f} s.")
        print(f"  Encryption adds {ours - without:.2f} s, and `gpg --decrypt` takes {theirs:.2f} s.")

    def scale(self) -> None:
        cases = [
            ("plain", False, (), "append"),
            ("a primary key", True, (), "append"),
            ("an upsert", True, (), "upsert"),
            ("2,000 partitions", False, ("bucket(2000, l_orderkey)",), "append"),
        ]
        for title, has_key, partition_by, mode in cases:
            runs = []
            for data in [self.data, generate(self.folder, SCALE * 10)]:
                tries = []
                for _ in range(min(ROUNDS, 3)):
                    site = self.site(has_key, partition_by, mode)
                    site.pack(data)
                    tries.append(self.ingest(site))
                runs.append(Run(statistics.median(run.seconds for run in tries), max(run.memory for run in tries)))
            small, large = runs
            print(f"Ten times the size, {title}: {small.seconds:.2f} s to {large.seconds:.1f} s,", end=" ")
            print(
                f"{large.seconds / small.seconds:.1f} times; {small.memory / MIB:.0f} to {large.memory / MIB:.0f} MiB"
            )

    def some_rows(self, first_order: int) -> Path:
        with self.data.open() as lines:
            header, *rows = itertools.islice(lines, 101)
        keyed = (f"{first_order + number},{row.split(',', 1)[1]}" for number, row in enumerate(rows))
        (self.folder / "some.csv").write_text(header + "".join(keyed))
        return self.folder / "some.csv"

    def approve(self, site: Site) -> None:
        site.run(f"approve I-{site.sequences['lineitem']} --key reviewer --reason fine")

    def small(self) -> None:
        site = Site(self.binary, self.folder / "site", self.rules, contract(has_key=False), "allow_repeats = true")
        with self.serving(site) as send:
            alone = [send("other", self.some_rows(number * 100)) for number in range(ROUNDS)]
            beside = []
            for number in range(ROUNDS):
                site.pack(self.data, out="large")
                beside.append(send("other", self.some_rows((ROUNDS + number) * 100), behind="large"))
        for title, times in [("alone", alone), ("just behind another feed's 380 MB", beside)]:
            print(
                f"From its last byte to pending, {title}: {statistics.median(times):.2f} s, at most {max(times):.2f} s"
            )

    @contextlib.contextmanager
    def serving(self, site: Site) -> Iterator[Callable[..., float]]:
        command = [self.binary, "serve", "--listen", "127.0.0.1:0", "--json"]
        with subprocess.Popen(command, cwd=site.root, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as service:  # type: ignore[arg-type]
            assert service.stdout and service.stderr
            verdicts = map(json.loads, service.stdout)
            next(line for line in service.stderr if b"Watching" in line)

            def send(feed: str, data: Path, behind: str = "") -> float:
                site.pack(data, feed, out="small")
                for folder in filter(None, [behind, "small"]):
                    for path in sorted((site.root / folder).iterdir()):
                        path.rename(site.root / "inbox" / path.name)
                started, times = time.monotonic(), {}
                for verdict in itertools.islice(verdicts, 1 + bool(behind)):
                    assert verdict["state"] == "pending"
                    times[verdict["feed"]] = time.monotonic() - started
                return times[feed]

            try:
                yield send
            finally:
                service.terminate()

    def export(self) -> None:
        (overhead, _), (whole, peer) = self.time_export(self.some_rows(1)), self.time_export(self.data)
        print(f"An export, whole: {whole:.3f} s, and {overhead:.3f} s on 100 rows. DuckDB's query: {peer:.3f} s.")
        print(f"  The rows add {whole - overhead:.3f} s: {peer / (whole - overhead):.2f} times as fast as that query.")

    def time_export(self, data: Path) -> tuple[float, float]:
        site = self.site()
        site.pack(data)
        self.ingest(site)
        self.approve(site)
        dimensions = ["l_returnflag", "l_linestatus"]
        sums = {"quantity": "l_quantity", "price": "l_extendedprice", "revenue": "l_extendedprice * (1 - l_discount)"}
        metrics = [{"name": name, "agg": "sum", "expr": value} for name, value in sums.items()]
        file = {"name": "pricing", "table": "tpch.lineitem", "label": "INTERNAL", "metrics": metrics}
        file |= {"dimensions": [{"name": name} for name in dimensions], "disclosure": {"min_units": 10, "unit": "row"}}  # type: ignore[dict-item]
        (site.root / "metrics/pricing.yaml").write_text(json.dumps(file))
        figures = ", ".join(f"sum({value})" for value in sums.values())
        files = list(map(str, site.data_files()))
        query = f"SELECT {', '.join(dimensions)}, {figures} FROM read_parquet({files}) GROUP BY ALL"
        ours, theirs = [], []
        for number in range(1, ROUNDS + 1):
            ask = f"export {' '.join(sums)} --by {','.join(dimensions)} --to partner --purpose bench --key analyst"
            ours.append(timed(lambda: site.run(ask)))  # noqa: B023
            site.run(f"withdraw E-{number} --key analyst")
            theirs.append(timed(lambda: self.duckdb.connect().sql(query).fetchall()))
        return statistics.median(ours), statistics.median(theirs)


def main(binary: str, folder: str, *parts: str) -> None:
    paths = Path(binary).resolve(), Path(folder).resolve()
    large, small = Bench(*paths), SmallWork(*paths)
    for part in parts or [*LARGE_PARTS, *SMALL_PARTS]:
        getattr(small if part in SMALL_PARTS else large, part)()
        sys.stdout.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
