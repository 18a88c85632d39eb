"""The same job without icelock: python benches/peers.py PEER DATA SITE OUT [key].

It prints its seconds, which leave out starting Python and loading the libraries.
"""

import hashlib
import importlib
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from lineitem import COLUMNS, DECIMAL, KEY, PATTERNS, RANGES


def source(data: Path) -> str:
    if data.suffix == ".parquet":
        return f"read_parquet('{data}')"
    return f"read_{'json' if data.suffix == '.jsonl' else 'csv'}('{data}', columns = {COLUMNS})"


def with_duckdb(duckdb: Any, data: Path, out: Path, has_key: bool) -> None:
    duckdb.sql(f"COPY (FROM {source(data)}) TO '{out}/rows.parquet' (COMPRESSION zstd)")
    if has_key:
        require_none(duckdb, f"FROM '{out}/rows.parquet' GROUP BY {', '.join(KEY)} HAVING count(*) > 1")


def with_polars(polars: Any, data: Path, out: Path) -> None:
    kinds = {"bigint": polars.Int64, "int": polars.Int32, DECIMAL: polars.Decimal(15, 2), "date": polars.Date}
    schema = {name: kinds.get(kind, polars.String) for name, kind in COLUMNS.items()}
    polars.scan_csv(data, schema=schema).sink_parquet(out / "rows.parquet", compression="zstd")


def stitched(modules: list[Any], data: Path, site: Path, out: Path, has_key: bool) -> None:
    duckdb, yara_x, catalogs = modules
    (manifest,) = site.glob("inbox/*.sha256")
    (out / "signers").write_text("operator " + (site / "operator.pub").read_text())
    verify = f"ssh-keygen -Y verify -f {out}/signers -I operator -n file -s {manifest}.sig"
    subprocess.run(verify.split(), input=manifest.read_bytes(), capture_output=True, check=True)
    with data.open("rb") as file:
        assert hashlib.file_digest(file, "sha256").hexdigest() in manifest.read_text()
    assert not yara_x.Scanner(yara_x.compile((site / "rules/bench.yar").read_text())).scan_file(data).matching_rules

    rows = duckdb.sql(f"FROM {source(data)}").to_arrow_table()
    duckdb.register("delivered", rows)
    breaches = [f"{name} IS NULL" for name in COLUMNS]
    breaches += [f"{name} NOT BETWEEN {low} AND {high}" for name, (low, high) in RANGES.items()]
    breaches += [f"NOT regexp_matches({name}, '{pattern}')" for name, pattern in PATTERNS.items()]
    require_none(duckdb, f"FROM delivered WHERE {' OR '.join(breaches)}")
    if has_key:
        require_none(duckdb, f"FROM delivered GROUP BY {', '.join(KEY)} HAVING count(*) > 1")

    catalog = catalogs.SqlCatalog("peer", uri=f"sqlite:///{out}/catalog.db", warehouse=f"file://{out}")
    catalog.create_namespace("tpch")
    catalog.create_table("tpch.lineitem", rows.schema).append(rows)


def require_none(duckdb: Any, rows: str) -> None:
    assert not duckdb.sql(f"SELECT 1 {rows} LIMIT 1").fetchall()


def main(peer: str, data: str, site: str, out: str, key: str = "") -> None:
    names = {"stitched": ["duckdb", "yara_x", "pyiceberg.catalog.sql", "pyiceberg.io.pyarrow"]}.get(peer, [peer])
    modules = [importlib.import_module(name) for name in names]
    started = time.monotonic()
    if peer == "stitched":
        stitched(modules[:3], Path(data), Path(site), Path(out), bool(key))
    elif peer == "duckdb":
        with_duckdb(modules[0], Path(data), Path(out), bool(key))
    else:
        with_polars(modules[0], Path(data), Path(out))
    print(time.monotonic() - started)


if __name__ == "__main__":
    main(*sys.argv[1:])
