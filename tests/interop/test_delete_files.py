"""A small correction writes a delete file, and everything that reads or changes the table honours it."""

import json
import shutil

import polars
import pyarrow.parquet as pq
import pytest
from conftest import Site
from reader_site import ids
from test_purge import SPILL, having, rows
from test_transfer import FEED, SENDER
from years import Years

METRICS = {"name": "m", "table": "lake.rows", "label": "INTERNAL", "disclosure": {"min_units": 3, "unit": "row"}}
METRICS |= {"dimensions": [{"name": "value"}], "metrics": [{"name": "n", "agg": "count"}]}
COUNT = 100


@pytest.fixture(params=[2, 3], ids=["positions", "vectors"])
def format_version(request):
    return request.param


@pytest.fixture
def years(site, format_version):
    """One data file has the ids 0 to 99. I-2 has corrected 7 and 99."""
    years = Years(site, format_version=format_version)
    (site.root / "metrics/m.yaml").write_text(json.dumps(METRICS))
    years.publish("append", rows(range(COUNT), "a", "first"))
    years.publish("upsert", rows([7, 99], "a", "second"))
    return years


def delete_files(site, table="lake.rows"):
    return [file for task in site.table(table).scan().plan_files() for file in task.delete_files]


def stored_files(site):
    return {path for path in (site.root / "state/warehouse/lake/rows/data").rglob("*") if path.is_file()}


def values(years, hold=None):
    """Those that are not as first sent. No key may be read twice."""
    found = years.rows(hold)
    assert len({row["id"] for row in found}) == len(found)
    return len(found), {row["id"]: row["value"] for row in found if row["value"] != "first"}


def verify(site):
    assert site.run("audit", "verify")["verified"]


def test_each_data_file_has_one_delete_file_until_maintenance_folds_it_in(years, format_version):
    site = years.site
    (large,) = [path for path in stored_files(site) if path.suffix == ".parquet" and len(pq.read_table(path)) == COUNT]
    years.hold("court")
    years.publish("upsert", rows([8], "a", "third"))
    (deletes,) = delete_files(site)
    assert (deletes.record_count, deletes.file_format) == (3, {2: "PARQUET", 3: "PUFFIN"}[format_version])
    assert str(large) in str([task.file.file_path for task in site.table().scan().plan_files()])
    corrected = (COUNT, {7: "second", 8: "third", 99: "second"})
    assert values(years) == corrected
    assert polars.scan_iceberg(site.table()).collect().height == COUNT
    assert site.run("table", "list")[0]["rows"] == COUNT
    verify(site)

    years.maintain()
    assert (delete_files(site), values(years)) == ([], corrected)
    assert values(years, "court") == (COUNT, {7: "second", 99: "second"})
    years.approve(years.ask("table", "lift", "lake.rows", "--name", "court"))
    years.maintain()
    assert len(stored_files(site)) == 1
    verify(site)


def test_two_pending_corrections_of_one_file_both_take_effect(years):
    one, other = (years.send("upsert", rows([key], "a", "third")) for key in (1, 2))
    assert [years.approve(request)["state"] for request in (other, one)] == ["published", "published"]
    assert values(years) == (COUNT, {1: "third", 2: "third", 7: "second", 99: "second"})
    assert [file.record_count for file in delete_files(years.site)] == [4]


def test_a_large_correction_and_a_feed_without_delete_files_rewrite_the_file(years):
    years.publish("upsert", rows(range(30), "a", "third"))
    assert (delete_files(years.site), len(values(years)[1])) == ([], 31)
    years.feed_settings["delete_files"] = False
    years.configure()
    years.publish("upsert", rows([50], "a", "third"))
    assert (delete_files(years.site), len(values(years)[1])) == ([], 32)


def test_a_deleted_row_is_not_traced_counted_or_taken_for_a_duplicate(years):
    site = years.site
    traced = site.run("trace", "lake.rows", "--where", "id=7", "--key", "auditor")
    assert [delivery["id"] for delivery in traced["deliveries"]] == ["I-2"]
    assert site.ask("n")["export"]["result"]["rows"] == [[str(COUNT)]]

    years.approve(years.ask("retract", "I-2"))
    assert values(years) == (COUNT - 2, {})
    assert site.table().properties["icelock.watermark.high"] == "98"
    years.publish("append", rows([7], "a", "again"))
    assert years.send("append", rows([8], "a", "again"), status=1)["state"] == "quarantined"
    years.approve(years.ask("retract", "I-1"))
    assert (delete_files(site), values(years)) == ([], (1, {7: "again"}))
    verify(site)


def test_the_memory_of_releases_sees_a_row_that_only_a_delete_file_removed(years):
    site = years.site
    released = site.ask("n", "--where", "value=first")
    assert released["export"]["result"]["rows"] == [["98"]]
    years.approve(released)
    years.publish("upsert", rows([8], "a", "third"))
    assert site.ask("n", "--where", "value=first")["export"]["result"]["rows"] != [["97"]]


def test_a_rollback_brings_the_deleted_rows_back(years):
    first = years.site.table().history()[0].snapshot_id
    years.approve(years.ask("table", "rollback", "lake.rows", "--to", first))
    assert values(years) == (COUNT, {})
    years.publish("upsert", rows([8], "a", "third"))
    assert values(years) == (COUNT, {8: "third"})


@pytest.mark.parametrize("words", [["purge", "I-3"], ["erase", "lake.rows", "--where", f"value={SPILL}"]], ids=str)
def test_the_bytes_of_a_deleted_row_go_with_a_purge_or_an_erasure(years, words):
    site = years.site
    years.publish("append", rows([200], "a", SPILL))
    years.maintain()
    years.publish("upsert", rows([200, 8], "a", "third"))
    years.hold("court")
    pending = years.send("upsert", rows([9], "a", "fourth"))
    years.site.run("table", "maintain", "lake.rows", "--keep", "0s")
    assert "state/warehouse.parquet" in having(site.root)
    years.approve(years.ask(*words))
    assert having(site.root) == set()
    corrected = {7: "second", 8: "third", 99: "second", 200: "third"}
    assert values(years) == values(years, "court") == (COUNT + 1, corrected)
    years.approve(site.run("show", pending["id"]))
    assert values(years) == (COUNT + 1, corrected | {9: "fourth"})
    verify(site)


def test_an_erasure_says_when_only_deleted_rows_have_the_key(years):
    years.publish("upsert", rows([7, 99], "a", "third"))
    request = years.ask("erase", "lake.rows", "--where", "value=second")
    assert "that main of lake.rows no longer shows" in json.dumps(years.site.run("show", request["id"]))


def test_an_erasure_moves_the_positions_of_a_file_that_it_rewrites(years):
    years.hold("court")
    years.publish("upsert", rows([8], "a", "third"))
    years.approve(years.ask("erase", "lake.rows", "--where", "id=3"))
    assert values(years) == (COUNT - 1, {7: "second", 8: "third", 99: "second"})
    assert values(years, "court") == (COUNT - 1, {7: "second", 99: "second"})
    assert 3 not in [row["id"] for row in years.rows()]
    verify(years.site)


def test_a_restored_site_has_the_same_rows(years, tmp_path):
    years.hold("court")
    pending = years.send("upsert", rows([8], "a", "third"))
    years.restore(tmp_path / "elsewhere")
    assert values(years) == values(years, "court") == (COUNT, {7: "second", 99: "second"})
    years.approve(years.site.run("show", pending["id"]))
    assert values(years) == (COUNT, {7: "second", 8: "third", 99: "second"})
    verify(years.site)


@pytest.mark.parametrize("lost", ["*-deletes.*", "*"])
def test_a_lost_delete_file_stops_exports_and_is_repaired(years, lost):
    site, before = years.site, years.rows()
    for path in filter(lambda path: path.match(lost), stored_files(site)):
        path.unlink()
    assert not site.run("audit", "verify", status=1)["verified"]
    assert "table repair" in site.run("export", "n", "--to", "partner", "--purpose", "p", "--key", "analyst", status=1)
    years.approve(years.ask("table", "repair", "lake.rows"))
    assert years.rows() == before
    verify(site)


def test_no_deleted_row_leaves_in_a_transfer(years, tmp_path, format_version):
    site = years.site
    years.publish("append", rows([200], "a", SPILL))
    years.maintain()
    years.publish("upsert", rows([200, 8], "a", "third"))
    years.hold("court")
    years.maintain()
    years.publish("upsert", rows([9], "a", "third"))
    assert delete_files(site)
    asked = site.run("table", "export", "lake.rows", "--to", "far", "--purpose", "a copy", "--key", "auditor")
    years.approve(asked)
    assert having(site.root / "outbox") == set()

    (tmp_path / "far").mkdir()
    shutil.copy(site.root / "keys/site.pub", tmp_path / "far/near.pub")
    far = Years(Site(tmp_path / "far"), years.columns, "far", SENDER)
    with (far.site.root / "icelock.toml").open("a") as settings:
        settings.write(f"{FEED}format_version = {format_version}\n")
    shutil.copytree(site.root / "outbox/far", far.site.root / "inbox", dirs_exist_ok=True)
    far.approve(far.site.run("ingest")[0])
    theirs, ours = site.table(), far.site.table("lake.copy")
    assert len(ours.snapshots()) == 3
    for snapshot in ours.snapshots():
        scans = (
            table.scan(snapshot_id=snapshot.snapshot_id, selected_fields=("id", "value")) for table in (theirs, ours)
        )
        sent, taken = (scan.to_arrow().sort_by("id").to_pylist() for scan in scans)
        assert sent == taken
    verify(far.site)


def test_readers_and_reviewers_see_no_deleted_row(lake, format_version):
    lake.configure(mode="upsert", format_version=format_version)
    lake.publish(*(f"{key},north,card,first" for key in range(20)))
    lake.publish("3,south,card,second")
    pending = lake.stage("4,south,card,third")
    assert len(delete_files(lake, "sales.orders")) == 1
    query = "SELECT count(*), count(*) FILTER (WHERE note = 'first') FROM"
    assert lake.sql(f"{query} orders") == lake.sql(f"{query} orders", person="ben") == [(20, 19)]
    assert lake.sql("SELECT count(*) FROM orders") == [(20,)]
    assert lake.sql(f"{query} orders", person="cy") == [(19, 19)]
    assert lake.sql("SELECT note FROM orders WHERE id = 3") == [("second",)]
    assert lake.sql(f"{query} result", "--request", pending["id"], person="reviewer1") == [(20, 18)]
    with lake.serve() as server:
        table = server.catalog("ana").load_table("sales.orders")
        assert ids(table) == list(range(20))
        assert sorted(polars.scan_iceberg(table).collect()["id"]) == list(range(20))
        assert server.flight_rows("SELECT count(*) FROM sales.orders", server.token("ben")) == [(20,)]


def test_a_table_moves_up_to_version_3_after_review_and_never_back(site):
    years = Years(site)
    years.publish("append", rows(range(COUNT), "a", "first"))
    years.publish("upsert", rows([7], "a", "second"))
    years.hold("court")
    pending = years.send("upsert", rows([9], "a", "third"))
    years.feed_settings["format_version"] = 3
    assert "version 3" in str(years.alter()["change"]["points"])
    years.approve(site.run("show", pending["id"]))
    years.publish("upsert", rows([8], "a", "third"))
    assert site.table().metadata.format_version == 3
    assert [file.file_format for file in delete_files(site)] == ["PUFFIN"]
    assert values(years) == (COUNT, {7: "second", 8: "third", 9: "third"})
    assert values(years, "court") == (COUNT, {7: "second"})
    years.maintain()
    verify(site)

    years.feed_settings["format_version"] = 2
    years.configure()
    assert "format_version = 3" in str(site.run("doctor", status=1))
