"""The main job on real data: what PyIceberg finds, and what is released."""

import csv
from collections import defaultdict
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from conftest import sent


def assert_same_rows(stored, expected):
    stored = stored.sort_by([("_delivery", "ascending"), ("_record", "ascending")])
    assert stored.select(expected.column_names).cast(expected.schema).equals(expected)


def test_main_has_exactly_the_approved_rows_and_a_branch_the_pending_ones(site, flights):
    table = site.table("aviation.flights")
    assert table.metadata.format_version == 2
    assert set(table.refs()) == {"main", flights[1]["branch"]}
    assert_same_rows(table.scan().to_arrow(), sent(site, 1, 3))
    assert_same_rows(table.scan().use_ref(flights[1]["branch"]).to_arrow(), sent(site, 2))

    expected = sent(site, 1, 3)
    late = pa.scalar("2013-03-31T00:00:00Z").cast(expected["time_hour"].type)
    for condition, mask in [
        ("carrier = 'UA' AND distance > 2000", (pc.field("carrier") == "UA") & (pc.field("distance") > 2000)),
        ("time_hour >= '2013-03-31T00:00:00+00:00'", pc.field("time_hour") >= late),
        ("tailnum = 'N14228'", pc.field("tailnum") == "N14228"),
        ("dep_time IS NULL", pc.field("dep_time").is_null()),
    ]:
        assert_same_rows(table.scan(row_filter=condition).to_arrow(), expected.filter(mask))
    assert len(list(table.scan(row_filter="time_hour >= '2013-04-01T00:00:00+00:00'").plan_files())) == 1

    summary = table.current_snapshot().summary
    assert (summary["published-wap-id"], summary["icelock.digest"]) == (flights[0]["id"], flights[0]["digest"])
    assert table.snapshot_by_id(int(summary["source-snapshot-id"])).summary["wap.id"] == flights[0]["id"]
    classified = table.schema().find_field("tailnum").field_id
    for task in table.scan().plan_files():
        assert classified not in task.file.lower_bounds and classified not in task.file.upper_bounds
        footer = pq.read_metadata(task.file.file_path.removeprefix("file://"))
        assert footer.row_group(0).column(0).compression == "ZSTD"

    site.decide("reject", flights[1])
    table = site.table("aviation.flights")
    assert set(table.refs()) == {"main"}
    assert_same_rows(table.scan().to_arrow(), sent(site, 1, 3))


def test_released_figures_equal_an_independent_computation(site, flights):
    metrics = ["flights", "total_distance", "mean_departure_delay"]
    question = ["--by", "dest,part_of_day", "--where", "origin!=EWR", "--where", "month<=3"]
    request = site.run("export", *metrics, *question, "--to", "partner", "--purpose", "test", "--key", "analyst")
    site.decide("approve", request)
    site.decide("approve", request, "reviewer2")

    cells = defaultdict(list)
    for row in sent(site, 1, 3).filter(pc.field("origin") != "EWR").to_pylist():
        cells[row["dest"], "morning" if row["hour"] < 12 else "later"].append(row)
    expected = []
    for key, rows in sorted(cells.items()):
        delays = [row["dep_delay"] for row in rows if row["dep_delay"] is not None]
        mean = sum(delays) / len(delays) if len(delays) >= 10 else None
        if len(rows) >= 10:
            expected.append((*key, len(rows), sum(row["distance"] for row in rows), mean))
    assert 0 < len(expected) < len(cells)

    with open(site.root / "outbox/partner/partner-000001.csv", newline="") as released:
        header, *rows = csv.reader(released)
    assert header == ["dest", "part_of_day", *metrics]
    assert [(a, b, int(n), Decimal(far), float(mean) if mean else None) for a, b, n, far, mean in rows] == expected


def test_the_audit_finds_what_another_engine_appended(site, flights):
    site.run("audit", "verify")
    table = site.table("aviation.flights")
    table.append(table.scan(limit=1).to_arrow())
    problems = site.run("audit", "verify", status=1)["problems"]
    assert f"main is at snapshot {table.current_snapshot().snapshot_id}, and the ledger does not" in problems[0]
