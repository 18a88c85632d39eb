"""What governed reading costs: python benches/reading.py BINARY FOLDER [SCALE].

It publishes TPC-H's lineitem, and compares `icelock sql` with DuckDB on the same files, a scan through the catalog
with a direct one, and an import beside queries with one on an idle server. ROUNDS sets the number of runs.
"""

import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import lineitem
import polars
from pyiceberg.catalog import Catalog
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.catalog.sql import SqlCatalog

ROUNDS = int(os.environ.get("ROUNDS", 9))
# Queries 1 and 6 of the TPC-H specification, with its validation parameters.
QUERIES = {
    "query 1": """
        SELECT l_returnflag, l_linestatus, sum(l_quantity) AS sum_qty, sum(l_extendedprice) AS sum_base_price,
            sum(l_extendedprice * (1 - l_discount)) AS sum_disc_price,
            sum(l_extendedprice * (1 - l_discount) * (1 + l_tax)) AS sum_charge,
            avg(l_quantity) AS avg_qty, avg(l_extendedprice) AS avg_price, avg(l_discount) AS avg_disc,
            count(*) AS count_order
        FROM lineitem WHERE l_shipdate <= DATE '1998-12-01' - INTERVAL '90' DAY
        GROUP BY l_returnflag, l_linestatus ORDER BY l_returnflag, l_linestatus""",
    "query 6": """
        SELECT sum(l_extendedprice * l_discount) AS revenue FROM lineitem
        WHERE l_shipdate >= DATE '1994-01-01' AND l_shipdate < DATE '1994-01-01' + INTERVAL '1' YEAR
            AND l_discount BETWEEN 0.06 - 0.01 AND 0.06 + 0.01 AND l_quantity < 24""",
}


def compare(name: str, ours: Callable[[], Any], theirs: Callable[[], Any]) -> None:
    """Runs the two in turns, after one run of each that is not timed and whose results must agree."""
    if not agree(ours(), theirs()):
        sys.exit(f"{name}: {ours()} is not {theirs()}")
    rounds = [(seconds_of(ours), seconds_of(theirs)) for _ in range(ROUNDS)]
    own, other = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name}: {own:.3f} s against {other:.3f} s, which is {own / other:.2f} times as long", flush=True)


def seconds_of(work: Callable[[], Any]) -> float:
    started = time.monotonic()
    work()
    return time.monotonic() - started


def agree(one: Any, other: Any) -> bool:
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(agree, one, other))
    # An average of decimals has six places in one engine, and is a double in the other.
    return bool(one == other) if isinstance(one, str) else math.isclose(one, other, rel_tol=1e-14, abs_tol=1e-5)


def by_icelock(site: lineitem.Site, query: str, *words: str) -> list[Any]:
    command = [str(site.binary), "sql", query, "--key", "reader", "--json", *words]
    return [list(row.values()) for row in json.loads(subprocess.check_output(command, cwd=site.root))]


def by_duckdb(site: lineitem.Site, query: str) -> list[Any]:
    with duckdb.connect() as connection:
        connection.read_parquet([str(path) for path in site.data_files()]).create_view("lineitem")
        return list(connection.execute(query).fetchall())


def scan_with_pyiceberg(catalog: Catalog) -> int:
    return int(catalog.load_table("tpch.lineitem").scan().to_arrow().num_rows)


def scan_with_polars(catalog: Catalog) -> int:
    return polars.scan_iceberg(catalog.load_table("tpch.lineitem")).collect().height


@contextlib.contextmanager
def served(site: lineitem.Site) -> Iterator[str]:
    command = [str(site.binary), "serve", "--listen", "127.0.0.1:0", "--log-level", "error"]
    address = site.root / "state/console.url"
    with subprocess.Popen(command, cwd=site.root, stdout=subprocess.DEVNULL) as server:
        while not address.exists() and server.poll() is None:
            time.sleep(0.1)
        try:
            yield address.read_text()
        finally:
            server.terminate()


@contextlib.contextmanager
def busy_readers(site: lineitem.Site, url: str) -> Iterator[None]:
    stop = threading.Event()

    def keep_asking() -> None:
        while not stop.is_set():
            by_icelock(site, QUERIES["query 1"], "--server", url)

    readers = [threading.Thread(target=keep_asking) for _ in range(4)]
    for reader in readers:
        reader.start()
    try:
        yield
    finally:
        stop.set()
        for reader in readers:
            reader.join()


def seconds_to_import(site: lineitem.Site, data: Path) -> float:
    disk = f"disk-{site.sequences['other']}"
    site.pack(data, "other", disk)
    started = time.monotonic()
    (request,) = site.run(f"ingest {disk}")
    seconds = time.monotonic() - started
    site.run(f"reject {request['id']} --key reviewer --reason timed")
    return seconds


def main(binary: str, folder: str, scale: str = "1") -> None:
    root = Path(folder).resolve()
    site = lineitem.Site(Path(binary).resolve(), root / "site", lineitem.markers(), lineitem.contract(has_key=False))
    site.pack(lineitem.generate(root, float(scale)))
    site.run("ingest")
    site.run("approve I-1 --key reviewer --reason fine")
    for name, query in QUERIES.items():
        compare(f"{name}, beside DuckDB", partial(by_icelock, site, query), partial(by_duckdb, site, query))

    with served(site) as url:
        direct = SqlCatalog("icelock", uri=f"sqlite:///{site.root}/state/catalog.db")
        token = site.run(f"token --server {url} --key reader")["token"]
        governed = RestCatalog("icelock", uri=f"{url}/iceberg", token=token)
        for scan in [scan_with_pyiceberg, scan_with_polars]:
            compare(f"{scan.__name__}, beside a direct one", partial(scan, governed), partial(scan, direct))

        data, idle, busy = lineitem.generate(root, 0.5), [], []
        for _ in range(3):
            idle.append(seconds_to_import(site, data))
            with busy_readers(site, url):
                busy.append(seconds_to_import(site, data))
        print(f"an import: {statistics.median(busy):.2f} s beside four readers, {statistics.median(idle):.2f} s alone")


if __name__ == "__main__":
    main(*sys.argv[1:])
