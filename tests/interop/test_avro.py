"""Avro as fastavro writes it."""

import datetime as dt
import io
import random
from decimal import Decimal

import fastavro
import pytest
from reading import contract_for, read

ZONED = {"type": "long", "logicalType": "timestamp-micros"}
FIELDS = {
    "id": "long",
    "kind": {"type": "enum", "name": "Kind", "symbols": ["post", "mail"]},
    "price": ["null", {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}],
    "at": ZONED,
    "tags": {"type": "array", "items": "string"},
    "sizes": {"type": "map", "values": "int"},
    "home": ["null", {"type": "record", "name": "Home", "fields": [{"name": "zip", "type": "string"}]}],
}
NOON = dt.datetime(2024, 1, 31, 12, 0, 0, 1, dt.UTC)


def avro(fields, records, **options):
    schema = {
        "type": "record",
        "name": "Row",
        "fields": [{"name": name, "type": kind} for name, kind in fields.items()],
    }
    fastavro.writer(written := io.BytesIO(), schema, records, **options)
    return written.getvalue()


@pytest.mark.parametrize("codec", ["null", "deflate"])
def test_every_value_is_published_under_a_drafted_contract(site, codec):
    records = [
        {"id": n, "kind": "mail", "price": Decimal(n) / 100 if n % 2 else None, "at": NOON, "tags": ["é"] * (n % 3)}
        | {"sizes": {"a": n}, "home": {"zip": f"{n:05}"} if n % 5 else None}
        for n in range(3000)
    ]
    (site.root / "rows.avro").write_bytes(avro(FIELDS, records, codec=codec, sync_interval=4000))
    site.declare_as(site.run("contract", "infer", "rows.avro")["contract"])
    site.decide("approve", site.deliver("rows.avro"))
    assert site.stored().select(list(FIELDS)).to_pylist(maps_as_pydicts="strict") == records


def test_a_file_that_is_cut_or_miscounted_loses_no_row(tmp_path):
    whole = avro({"id": "long", "note": "string"}, [{"id": n, "note": "abc"} for n in range(5)])
    count = whole.index(whole[-16:]) + 16
    chance = random.Random(1)
    damaged = [whole[:end] for end in [count + 1, count + 9, len(whole) - 16, len(whole) - 1, 30]]
    damaged += [whole[:count] + bytes([2 * rows]) + whole[count + 1 :] for rows in (0, 4, 6, 63)]
    damaged += [whole[: count + 2] + chance.randbytes(25) + whole[-16:] for _ in range(3)]
    for content in damaged:
        (tmp_path / "rows.avro").write_bytes(content)
        reading = read(contract_for({"id": "bigint", "note": "string"}, {}), tmp_path / "rows.avro")
        assert reading.rows is None and "the Avro file cannot be read" in reading.said, reading.said


def test_a_number_is_a_date_only_under_an_epoch(tmp_path):
    (tmp_path / "rows.avro").write_bytes(avro({"day": "double"}, [{"day": 23406.0}]))
    assert read(contract_for({"day": "date"}, {}), tmp_path / "rows.avro").rows is None
    assert read(contract_for({"day": "date"}, {"epoch": "sas"}), tmp_path / "rows.avro").rows == [{"day": NOON.date()}]


def test_sparks_legacy_calendar_is_converted_or_refused(tmp_path):
    legacy = {"org.apache.spark.version": "3.5.1", "org.apache.spark.legacyDateTime": ""}
    (tmp_path / "days.avro").write_bytes(
        avro({"day": {"type": "int", "logicalType": "date"}}, [{"day": -719_164}, {"day": 0}], metadata=legacy)
    )
    days = read(contract_for({"day": "date"}, {}), tmp_path / "days.avro").rows
    assert days == [{"day": dt.date(1, 1, 1)}, {"day": dt.date(1970, 1, 1)}]
    (tmp_path / "times.avro").write_bytes(avro({"at": ZONED}, [{"at": NOON.replace(year=1899)}], metadata=legacy))
    assert "legacy calendar" in read(contract_for({"at": "timestamptz"}, {}), tmp_path / "times.avro").said
