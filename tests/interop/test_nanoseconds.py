"""A table of Iceberg's format version 3 keeps times to the nanosecond."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from partner_site import csv, messages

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


@pytest.fixture
def mixed(lake):
    """In the row 1, `fine` is 500 ns after `coarse`."""
    columns = [{"name": "id", "logicalType": "integer", "primaryKey": True}]
    columns += [{"name": "fine", "physicalType": "timestamp_ns"}, {"name": "coarse", "logicalType": "timestamp"}]
    lake.objects = [{"name": "rows", "properties": columns}]
    lake.feed["readers"] = ["ana", {"name": "cy", "where": "id = 1 AND fine <= coarse"}]
    lake.configure(format_version=3, mode="upsert", delete_when="fine = coarse")
    lake.approve(lake.send(csv("id,fine,coarse", "1,2025-01-01T00:00:00.000000500,2025-01-01T00:00:00")))
    return lake


def test_columns_of_both_units_are_compared_exactly_and_never_mixed_silently(mixed):
    assert mixed.sql("SELECT fine > coarse, fine = coarse, coarse < fine FROM orders") == [(True, False, True)]
    assert mixed.sql("SELECT id FROM orders", person="cy") == []
    assert mixed.sql("SELECT count(*) FROM orders a JOIN orders b ON a.fine = b.coarse") == [(0,)]
    assert mixed.sql("SELECT CAST(fine AS TIMESTAMP(6)) = coarse, coarse < now() FROM orders") == [(True, True)]
    lossy = ["fine - coarse", "coalesce(fine, coarse)", "CASE WHEN id = 1 THEN fine ELSE coarse END", "[fine, coarse]"]
    lossy += ["coarse IN (SELECT fine FROM orders)", "coarse BETWEEN fine AND fine"]
    queries = [f"SELECT id FROM orders WHERE ({expression}) IS NOT NULL" for expression in lossy]
    queries += ["SELECT fine FROM orders UNION SELECT coarse FROM orders"]
    queries += ["SELECT 1 FROM (SELECT fine t FROM orders) a JOIN (SELECT coarse t FROM orders) b USING (t)"]
    for query in queries:
        assert "TIMESTAMP(9)" in mixed.refusal(query), query


def test_a_literal_is_compared_exactly_with_microseconds(mixed):
    mixed.approve(mixed.send(csv("id,fine,coarse", "2,2262-01-01T00:00:00,9999-12-31T00:00:00"), "second.csv"))
    after, before = "'2025-01-01T00:00:00.000000001'", "'2024-12-31T23:59:59.999999999'"
    expected = {
        "coarse = '9999-12-31T00:00:00'": [2],
        "coarse < TIMESTAMP '9999-12-31 00:00:00'": [1],
        "coarse < DATE '9999-12-31'": [1],
        "coarse IN ('9999-12-31', '2025-01-01 01:00:00+01:00')": [1, 2],
        "fine < coarse AND fine < DATE '9999-12-31'": [2],
        f"coarse < {after}": [1],
        f"{after} <= coarse": [2],
        f"coarse <= {before}": [],
        f"{before} < coarse": [1, 2],
        f"coarse BETWEEN {after} AND '9999-12-31'": [2],
    }
    for condition, ids in expected.items():
        assert mixed.sql(f"SELECT id FROM orders WHERE {condition} ORDER BY id") == [(id,) for id in ids], condition
    assert "finer than the microseconds" in mixed.refusal(f"SELECT id FROM orders WHERE coarse = {after}")


def test_a_draft_has_microseconds_for_what_pandas_writes(ticks, tmp_path):
    pq.write_table(pa.table({"at": pa.array([NOON], pa.timestamp("ns"))}), tmp_path / "sample.parquet")
    draft = ticks.text("contract", "infer", tmp_path / "sample.parquet")
    assert "logicalType: timestamp" in draft and "_ns" not in draft


def test_version_2_has_no_such_type(ticks):
    assert "format_version = 3" in ticks.configure(status=2, format_version=2)


def test_a_time_that_is_too_fine_is_not_taken_for_another_spelling(ticks):
    ticks.objects[0]["properties"] = [COLUMNS[0], {"name": "local", "logicalType": "timestamp"}]
    ticks.feed["table"] = "sales.coarse"
    ticks.configure()
    files = ticks.signed("orders.csv", csv("at,local", "2024-01-01T00:00:00Z,2024-01-01 00:00:00.000000001"))
    assert "spelling" not in messages(ticks.refuses(files, "finer than a microsecond"), "warning")


def test_a_reviewer_sees_the_last_digit(ticks):
    request = ticks.send(csv("at,local,n", *(f"2024-01-01T12:00:00.00000000{n}Z,,{n}" for n in (1, 2))))
    shown = ticks.text("show", request["id"])
    assert re.search(r"00\.000000001\S* to \S+00\.000000002", shown.replace(" 12:", "T12:")), shown
