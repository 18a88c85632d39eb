"""Spark reads every value of our tables. It has no type for a time of day."""

import base64
import datetime as dt
import json
import uuid
from decimal import Decimal

import pytest
from engines import register
from sites import rows

START = dt.datetime(1969, 12, 1)
# Each column's type, and its value for a number.
FLAT = {
    "flag": ("boolean", lambda n: n % 3 == 0),
    "small": ("int", lambda n: n - 500),
    "large": ("bigint", lambda n: (n - 500) << 40),
    "single": ("float", lambda n: n / 4),
    "real": ("double", lambda n: n / 7),
    "digit": ("decimal(1,0)", lambda n: Decimal(n % 19 - 9)),
    "short": ("decimal(9,2)", lambda n: Decimal(n - 500) / 100),
    "long": ("decimal(18,2)", lambda n: Decimal((n - 500) * 10**10) / 100),
    "wide": ("decimal(38,9)", lambda n: Decimal((n - 500) * 10**20) / 1000),
    "day": ("date", lambda n: START.date() + dt.timedelta(days=n)),
    "local": ("timestamp", lambda n: START + dt.timedelta(hours=n, microseconds=n)),
    "instant": ("timestamptz", lambda n: START.replace(tzinfo=dt.UTC) + dt.timedelta(hours=n, microseconds=n)),
    "words": ("string", lambda n: f"é{n}"),
    "key": ("uuid", lambda n: str(uuid.UUID(int=n * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128))),
    "four": ("fixed(4)", lambda n: n.to_bytes(4)),
    "blob": ("binary", lambda n: str(n).encode()),
}
# Each row's number. They lead to plain values, to a dictionary, and to pages without a value.
PATTERNS = {
    "rising": lambda row: row,
    "few": lambda row: None if row % 7 == 0 else row * row % 11,
    "null": lambda row: None,
}


def contract(name):
    options = {"logicalTypeOptions": {"format": "byte"}} if name == "blob" else {}
    return {"name": name, "physicalType": FLAT[name][0], **options}


def record(number):
    return {name: None if number is None else make(number) for name, (_, make) in FLAT.items()}


def as_json(value):
    return json.loads(json.dumps(value, default=lambda v: base64.b64encode(v).decode() if type(v) is bytes else str(v)))


def publish(site, columns, records):
    site.contract["properties"] = columns
    site.metrics = []
    site.add_feed("rows", "lake.rows", partition_by=[])
    site.init().publish(map(as_json, records))


def as_sent(row):
    """PySpark gives an instant in this machine's zone, without saying so."""
    return row | {"instant": row["instant"] and row["instant"].astimezone(dt.UTC)}


@pytest.mark.parametrize("count", [300, 25_000])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_vectorized_reader_reads_every_flat_type(spark, site, pattern, count):
    sent = [record(PATTERNS[pattern](row)) for row in range(count)]
    publish(site, [contract(name) for name in FLAT], sent)
    table = spark.table(register(spark, site))
    assert "ColumnarToRow" in table._jdf.queryExecution().executedPlan().toString()
    read = sorted((as_sent(row.asDict()) for row in table.collect()), key=lambda row: row["_record"])
    assert len(read) == count
    for number, (ours, theirs) in enumerate(zip(sent, read, strict=True), start=1):
        assert theirs == ours | {"_delivery": "I-1", "_record": number}


@pytest.mark.parametrize("format_version", [2, 3])
def test_deleted_rows_are_not_read(spark, site, format_version):
    site.add_feed("rows", "lake.rows", mode="upsert", format_version=format_version)
    site.init().publish(rows(0, 5000))
    site.publish(rows(10, 3, "second"))
    site.publish(rows(12, 3, "third"))
    expected = rows(0, 10) + rows(10, 2, "second") + rows(12, 3, "third") + rows(15, 4985)
    for delete_files in [2, 0]:
        name = register(spark, site)
        assert spark.table(f"{name}.delete_files").count() == delete_files
        assert [row.asDict() for row in spark.table(name).select(*expected[0]).orderBy("id").collect()] == expected
        assert spark.table(name).count() == 5000
        site.run("table", "maintain")


def test_a_filter_finds_its_row_by_each_type(spark, site):
    sent = [record(row) for row in range(2000)]
    publish(site, [contract(name) for name in FLAT], sent)
    table = spark.table(register(spark, site))
    for name in ["small", "large", "real", "digit", "short", "long", "wide", "day", "instant", "words"]:
        wanted = sent[1234][name]
        found = [row["_record"] for row in table.where(table[name] == wanted).select("_record").collect()]
        assert sorted(found) == [at + 1 for at, row in enumerate(sent) if row[name] == wanted], name


def test_every_type_is_read_inside_a_list_and_a_map(spark, site):
    columns = [
        {"name": "items", "items": {"properties": [contract(name) for name in FLAT]}},
        {"name": "lookup", "map": {"key": {"physicalType": "string"}, "value": {"physicalType": "uuid"}}},
    ]
    sent = [{"items": [record(row), record(None)], "lookup": {"k": record(row)["key"]}} for row in range(2000)]
    publish(site, columns, sent)
    read = spark.table(register(spark, site)).orderBy("_record").collect()
    assert [{"items": [as_sent(item.asDict()) for item in row["items"]], "lookup": row.lookup} for row in read] == sent
