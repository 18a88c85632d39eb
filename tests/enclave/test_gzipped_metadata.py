"""Another engine's table, whose metadata is compressed."""

import contextlib
import gzip
import sqlite3
from pathlib import Path

import pyarrow as pa
import pytest
from pyiceberg.catalog.sql import SqlCatalog
from sites import METRICS, rows


@pytest.mark.parametrize("ending", [".gz.metadata.json", ".metadata.json.gz"])
def test_an_export_reads_it_under_either_name(site, tmp_path, ending):
    site.init()
    database = site.root / "state/catalog.db"
    theirs = pa.Table.from_pylist(rows(0, 10))
    with SqlCatalog("icelock", uri=f"sqlite:///{database}", warehouse=f"file://{tmp_path}/theirs") as catalog:
        catalog.create_namespace("other")
        table = catalog.create_table("other.rows", theirs.schema)
        table.append(theirs)
    plain = Path(table.metadata_location.removeprefix("file://"))
    packed = plain.with_name(plain.name.replace(".metadata.json", ending))
    packed.write_bytes(gzip.compress(plain.read_bytes()))
    plain.unlink()
    with contextlib.closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("UPDATE iceberg_tables SET metadata_location = ?", [f"file://{packed}"])

    site.metrics = [METRICS | {"table": "other.rows"}]
    export = site.configure().export("n", "--by", "part")
    assert [count for _, count in export["export"]["result"]["rows"]] == ["5", "5"]

    packed.write_bytes(packed.read_bytes()[:-20])
    said = site.fails("export", "n", "--to", "partner", "--purpose", "test", "--key", "analyst")
    assert packed.name in said and "gzip is damaged" in said
