"""A table of Iceberg's format version 3 keeps times to the nanosecond."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from partner_site import csv

COLUMNS = [
    {"name": "at", "physicalType": "timestamptz_ns", "primaryKey": True},
    {"name": "local", "physicalType": "timestamp_ns"},
    {"name": "n", "logicalType": "integer"},
]
NOON = 1_704_110_400 * 10**9


@pytest.fixture
def ticks(lake):
    lake.objects = [{"name": "ticks", "properties": COLUMNS}]
    lake.feed["readers"] = ["ana"]
    lake.configure(format_version=3, mode="upsert", partition_by=["day(at)"], watermark="at")
    return lake


def stored(site):
    table = site.table("sales.orders").scan().to_arrow().sort_by("at")
    return list(zip(*(table[name].cast(pa.int64()).to_pylist() for name in ["at", "local", "n"]), strict=True))


def test_every_format_brings_nanoseconds_and_keys_differ_by_one(ticks, tmp_path):
    ticks.approve(ticks.send(csv("at,local,n", "2024-01-01T13:00:00.000000001+01:00,1969-12-31 23:59:59.999999999,1")))
    line = {"at": "2024-01-01T12:00:00.000000002Z", "local": "2024-01-01T12:00:00.5", "n": 2}
    ticks.approve(ticks.send(json.dumps(line).encode(), "second.jsonl"))
    columns = {"at": pa.array([NOON + 1, NOON + 3], pa.timestamp("ns", "UTC"))}
    columns |= {"local": pa.array([7, None], pa.timestamp("us")), "n": [3, 4]}
    pq.write_table(pa.table(columns), tmp_path / "third.parquet")
    third = ticks.send((tmp_path / "third.parquet").read_bytes(), "third.parquet")
    assert (third["effect"]["changed"], third["effect"]["added"]) == (1, 1)
    ticks.approve(third)

    expected = [(NOON + 1, 7000, 3), (NOON + 2, NOON + 5 * 10**8, 2), (NOON + 3, None, 4)]
    assert stored(ticks) == expected
    assert "12:00:00.000000003" in ticks.table("sales.orders").properties["icelock.watermark.high"]
    (found,) = ticks.sql('SELECT n, "at" FROM orders WHERE "at" = \'2024-01-01T12:00:00.000000002Z\'')
    assert found[0] == 2 and "12:00:00.000000002" in found[1]
    traced = ticks.run("trace", "sales.orders", "--where", "at=2024-01-01T12:00:00.000000002Z", "--key", "auditor")
    assert [delivery["id"] for delivery in traced["deliveries"]] == ["I-2"]
    ticks.run("table", "maintain", "--keep", "0s")
    assert stored(ticks) == expected
    ticks.verify()


@pytest.mark.parametrize(
    ("time", "cause"), [("2263-01-01T00:00:00Z", "2262"), ("2024-01-01T00:00:00.0000000001Z", "nanosecond")]
)
def test_a_time_that_the_type_cannot_hold_is_refused(ticks, time, cause):
    ticks.refuses(ticks.signed("orders.csv", csv("at,local,n", f"{time},,1")), cause)


def test_version_2_has_no_such_type(ticks):
    assert "format_version = 3" in ticks.configure(status=2, format_version=2)
